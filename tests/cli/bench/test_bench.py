"""`fourstroke bench`, against a real server and against small ones that misbehave."""

import contextlib
import json
import statistics
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fourstroke.cli.bench import BenchSettings, run
from fourstroke.cli.bench.client import TimedReply
from fourstroke.cli.bench.report import summarise
from fourstroke.cli.bench.workloads import STANDARD, WARM_UP, BenchWorkload
from fourstroke.common.errors import StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.server import FOURSTROKE, clean_environment, free_port, running_server


def test_against_a_real_server(tmp_path):
    def bench(*flags):
        command = [*FOURSTROKE, "bench", "--url", server.url, "--max-token-id", "255", *map(str, flags)]
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)

    with running_server(write_checkpoint(tmp_path / "model"), "--api-key", "secret") as server:
        own = bench(
            *("--api-key", "secret", "--input-len", 5, "--prefix-len", 64, "--output-len", 7),
            *("--num-prompts", 3, "--request-rate", 100, "--max-concurrency", 1, "--output-json", "-"),
        )
        mixed = bench(
            "--api-key", "secret", "--workload", "long", "single", "--output-json", tmp_path / "out"
        )
        keyless = bench()

    [result] = json.loads(own.stdout)
    assert (own.returncode, result["ok"], result["cached_tokens"]) == (0, True, 2 * 64)
    assert result["total_tok_s"] / result["output_tok_s"] == pytest.approx((69 + 7) / 7, rel=0.01)

    assert mixed.returncode != 0 and "long failed" in mixed.stderr  # it exceeds this model's context
    assert "HTTP 400" in mixed.stdout and mixed.stdout.splitlines()[2].startswith("single")
    assert [result["ok"] for result in json.loads((tmp_path / "out").read_text())] == [False, True]
    assert keyless.returncode != 0 and "HTTP 401" in keyless.stderr and "Traceback" not in keyless.stderr


@contextlib.contextmanager
def answering(*events):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def usage(completion_tokens):
    return {"usage": {"prompt_tokens": WARM_UP.prompt_tokens, "completion_tokens": completion_tokens}}


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([{"choices": [{"text": "a"}]}, usage(1)], "8 output tokens, but the usage says 64 and 1"),
        ([usage(WARM_UP.output_tokens)], "no token was streamed"),
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        ([[1, 2]], "not a JSON object"),
    ],
)
def test_a_server_that_skips_work_gets_no_figures(events, message):
    with answering(*events) as url, pytest.raises(StartupError, match=message):
        run(BenchSettings(url=url, model_name="any"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Cannot measure .* the connection failed"),
        ({"workload": ("tiny",)}, "no workload 'tiny'; choose from single"),
        ({"workload": ("single",), "input_len": 3}, "--input-len .* leave out --workload"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(StartupError, match=message):
        run(BenchSettings(url=f"http://127.0.0.1:{free_port()}", **flags))


def test_prompts_share_only_their_prefix_and_arrivals_keep_the_rate():
    first, second, *_ = STANDARD["agent"].prompts(1, range(1000, 30001))
    assert first[:1536] == second[:1536] and first[1536:] != second[1536:] and len(first) == 1600
    assert first != STANDARD["agent"].prompts(2, range(1000, 30001))[0]
    arrivals = BenchWorkload("own", 1, 4000, 1, 1, request_rate=8).arrivals(0)
    assert statistics.mean(arrivals) == pytest.approx(4000 / 8 / 2, rel=0.05)


def test_figures():
    replies = [TimedReply(0.0, [0.1, 0.2, 0.5], 16), TimedReply(1.0, [1.3, 1.4], None)]
    assert summarise(BenchWorkload("own", 1, 2, 10, 3, shared_tokens=20), replies, 2.0) == {
        "wall_s": 2.0, "output_tok_s": 3.0, "total_tok_s": 33.0, "ttft_p50_ms": 100.0, "ttft_p99_ms": 300.0,
        "itl_p50_ms": 100.0, "itl_p99_ms": 300.0, "chunks_per_token": 0.83, "cached_tokens": 16,
    }  # fmt: skip
