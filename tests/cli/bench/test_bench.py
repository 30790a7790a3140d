"""`fourstroke bench`, against a real server and against small ones that misbehave."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fourstroke.cli.bench import BenchSettings, run
from fourstroke.cli.bench.client import TimedReply
from fourstroke.cli.bench.load import _run
from fourstroke.cli.bench.report import summarise, summarise_turns
from fourstroke.cli.bench.workloads import STANDARD, WARM_UP, BenchWorkload, Conversations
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
        talks = bench(
            *("--api-key", "secret", "--workload", "conversations", "--scale", 1 / 256),
            *("--num-conversations", 2, "--output-json", tmp_path / "talks"),
        )
        keyless = bench()

    [result] = json.loads(own.stdout)
    assert (own.returncode, result["ok"], result["cached_tokens"]) == (0, True, 2 * 64)
    assert result["total_tok_s"] / result["output_tok_s"] == pytest.approx((69 + 7) / 7, rel=0.01)

    [result] = json.loads((tmp_path / "talks").read_text())
    assert (result["concurrency"], result["prompt_tokens"]) == (2, 256)
    assert 80 < result["cache_hit_percent"] <= 90  # only whole blocks hit
    assert "cache hits" in talks.stdout and "TTFT of later turns" in talks.stdout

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
        ({"scale": 0.5}, "--scale needs --workload conversations"),
        ({"workload": ("agent",), "num_conversations": 2}, "--num-conversations needs --workload"),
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


def test_conversations_have_64k_in_400_out_and_90_percent_that_a_cache_has_seen():
    [workload] = BenchSettings(workload=("conversations",), num_conversations=2).workloads()
    turns, others = map(list, workload.exchanges(1, range(1000, 30001)))
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(turns))
    assert turns[0][:16] != others[0][:16]
    assert (statistics.mean(map(len, turns)), workload.output_tokens) == (65536, 400)
    assert sum(map(len, turns[:-1])) / sum(map(len, turns)) == pytest.approx(0.9, abs=1e-4)
    assert "conversations" not in [each.name for each in BenchSettings().workloads()]


def test_conversations_take_turns_if_fewer_may_be_open():
    sent = []

    async def complete(model, prompt, tokens, on_chunk):
        sent.append(prompt)
        await asyncio.sleep(0)
        return TimedReply(0.0, [1.0, 2.0], 0)

    settings = BenchSettings(
        workload=("conversations",), num_conversations=3, num_turns=2, max_concurrency=1, scale=0.01
    )
    [workload] = settings.workloads()
    asyncio.run(_run(SimpleNamespace(complete=complete), "model", workload, 1, settings))
    whole = [list(turns) for turns in replace(workload, turns=12).exchanges(1, settings.token_ids)]
    assert sent == [turns[turn] for turn in range(2) for turns in whole]


def test_figures_of_turns():
    turns = [TimedReply(0.0, [4.0, 4.1, 4.2], 0), TimedReply(5.0, [5.5, 6.3], 80)]
    workload = Conversations(conversations=1, turns=2, prompt_tokens=100, output_tokens=3)
    assert summarise_turns(workload, [turns]) == {
        "first_turn_ttft_p50_ms": 4000.0, "later_turn_ttft_p50_ms": 500.0, "later_turn_ttft_p99_ms": 500.0,
        "tpot_p50_ms": 100.0, "tpot_p99_ms": 400.0, "itl_max_ms": 800.0, "cache_hit_percent": 48.8,
    }  # fmt: skip


def test_figures():
    replies = [TimedReply(0.0, [0.1, 0.2, 0.5], 16), TimedReply(1.0, [1.3, 1.4], None)]
    assert summarise(BenchWorkload("own", 1, 2, 10, 3, shared_tokens=20), replies, 2.0) == {
        "wall_s": 2.0, "output_tok_s": 3.0, "total_tok_s": 33.0, "ttft_p50_ms": 100.0, "ttft_p99_ms": 300.0,
        "itl_p50_ms": 100.0, "itl_p99_ms": 300.0, "chunks_per_token": 0.83, "cached_tokens": 16,
    }  # fmt: skip
