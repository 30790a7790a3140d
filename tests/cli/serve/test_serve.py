"""`fourstroke serve` as a process: what it says when it cannot start, and what it leaves behind."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.support.server import FOURSTROKE, clean_environment, eventually, free_port, running_server
from tests.support.streams import CLIENT, Stream

ENDLESS = {"messages": [{"role": "user", "content": "Go"}], "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def refusal(*arguments, env=None):
    """The one message of a start that fails. Its pipe closes only when every child has gone."""
    command = [*FOURSTROKE, "serve", "--port", str(free_port()), "--log-level", "error", *map(str, arguments)]
    done = subprocess.run(command, env=clean_environment(env), capture_output=True, text=True, timeout=300)
    assert done.returncode == 2, done.stderr
    [message] = done.stderr.splitlines()
    return message


def test_a_busy_port(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal(folder, "--port", port)


def test_an_unknown_model(tmp_path):
    assert refusal(tmp_path / "absent").endswith("absent is not a folder.")
    assert refusal(tmp_path).endswith("has no config.json.")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    assert "nobody/nothing is not on this machine" in refusal("nobody/nothing", env=offline)


def test_offline_without_the_demo_or_without_redis(folder, tmp_path):
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "FOURSTROKE_CACHE_DIR": str(tmp_path),
        "PATH": "",
    }
    assert "HuggingFaceTB/SmolLM2-135M-Instruct is not on this machine" in refusal(env=offline)
    assert "No Redis server is installed" in refusal(folder, env=offline)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"architectures": ["BertModel"]}, "Unsupported architecture: config.json names BertModel"),
        ({"hidden_size": 1 << 20, "vocab_size": 1 << 22}, "Not enough memory"),
    ],
)
def test_a_model_that_cannot_run(folder, tmp_path, fields, words):
    edit_config(model := shutil.copytree(folder, tmp_path / "model"), **fields)
    assert words in refusal(model)


def test_a_child_s_refusal_is_the_only_message(folder, tmp_path):
    tensors = read_tensors(model := shutil.copytree(folder, tmp_path / "model"))
    del tensors["model.norm.weight"]
    write_tensors(model, tensors)
    assert refusal(model) == "fourstroke worker: The checkpoint lacks tensors: model.norm.weight."


def test_a_bad_value_names_its_flag_and_variable(folder):
    message = refusal(folder, env={"FOURSTROKE_BLOCK_SIZE": "7"})
    assert (
        "--block-size (or FOURSTROKE_BLOCK_SIZE) cannot be '7': expected a whole number from 16 to 128"
        in message
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_behind(folder, number):
    with running_server(folder) as server:
        stream = Stream(server.url, ENDLESS)
        eventually(lambda: stream.arrivals)
        family = psutil.Process(server.process.pid).children(recursive=True)
        private = Path(server.redis_url.removeprefix("unix://")).parent
        assert private.stat().st_mode & 0o777 == 0o700
        assert [path.name for path in private.iterdir() if not path.is_socket()] == ["appendonlydir"]
        listening = [
            each.laddr for child in family for each in child.net_connections() if each.status == "LISTEN"
        ]
        assert listening == [("127.0.0.1", server.port)]

        server.process.send_signal(number)
        assert server.process.wait(60) == (0 if number == signal.SIGINT else -number)
        eventually(lambda: not any(map(is_alive, family)))
        stream.join()
        assert stream.error and not private.exists()
        assert "Traceback" not in server.log


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sigterm_lets_requests_finish_until_the_deadline(folder):
    with running_server(
        folder, "--shutdown-timeout", 10, "--max-num-seqs", 1, "--log-format", "json"
    ) as server:
        short = Stream(server.url, ENDLESS | {"max_tokens": 150})
        eventually(lambda: len(short.arrivals) > 1)
        long = Stream(server.url, ENDLESS | {"n": 128})
        eventually(lambda: long.arrivals)
        server.process.terminate()
        assert short.result()[0, "finish"] == "length"
        long.join()
        assert long.error == "The server is shutting down."
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_it_gives_up_on_a_child_that_keeps_failing(folder):
    with running_server(folder) as server:
        while server.process.poll() is None:
            with contextlib.suppress(KeyError, ProcessLookupError, psutil.NoSuchProcess):
                os.kill(server.pids()["detok"], signal.SIGKILL)
            time.sleep(0.02)
        assert server.process.returncode == 2
        assert "restarting it in 3.75 s" in server.log and "failed 6 times in a row; giving up" in server.log


def test_the_banner_s_request_works_when_pasted(folder):
    with running_server(folder, "--api-key", "opensesame", "--no-enable-prefix-caching") as server:
        banner = eventually(lambda: "Ctrl-C" in server.log and server.log)
        words = shlex.split(
            banner[banner.index("curl") : banner.index("Ctrl-C")].replace("$API_KEY", "opensesame")
        )
        headers = dict(value.split(": ") for flag, value in pairwise(words) if flag == "-H")
        assert CLIENT.post(words[1], headers=headers, json=json.loads(words[-1])).json()["choices"]
        assert "opensesame" not in banner
        again = CLIENT.post(words[1], headers=headers, json=json.loads(words[-1])).json()["usage"]
        assert again["prompt_tokens"] > 16 and again["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.slow
def test_a_redis_that_cannot_read_its_responses_ends_serve(folder):
    with running_server(folder) as server:
        private = Path(server.response_redis_url.removeprefix("unix://")).parent
        (private / "appendonlydir/appendonly.aof.manifest").write_text("damaged")
        os.kill(server.pids()["response-redis"], signal.SIGKILL)
        assert server.process.wait(120) == 2
        assert "The response-redis exited with status 1. It has failed 6 times" in server.log
