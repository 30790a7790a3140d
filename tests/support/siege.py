"""Hostile requests against a real server with GLM-5.2's tokenizer, while each service's memory is capped."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from tests.support.chat_files import edit_json
from tests.support.chat_models import write_chat_model
from tests.support.hostile import CHAT, COMPLETIONS, HI, HOSTILE, MB, Hostile
from tests.support.server import running_server
from tests.support.streams import CLIENT

MOST_GROWTH = 500 * MB
SERVICES = "gateway", "scheduler", "detok", "worker"


def _asking(path, status, **fields):
    return lambda: Hostile(path, json.dumps({"max_tokens": 1} | fields).encode(), status)


def _long(tokens, status, prompts=1, **fields):
    """A stream is left as soon as it is accepted, since reading its prompt would take hours."""

    def make():
        prompt = [[first, *[1000] * (tokens - 1)] for first in range(prompts)]
        return _asking(COMPLETIONS, status, prompt=prompt, **fields)()

    return make


def _optional_properties(count):
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(count)}}


# These pass the gateway's parsers, and multiply in the other services or in the reply.
MULTIPLIED = {
    "optional_characters": _asking(CHAT, 400, messages=HI, structured_outputs={"regex": "a?" * 50_000}),
    "optional_properties": _asking(
        CHAT, 200, messages=HI, max_tokens=30, structured_outputs={"json": _optional_properties(800)}
    ),
    "empty_arrays": lambda: Hostile(CHAT, b'{"messages": [' + b"[]," * 20 * MB + b"[]]}", 413),
    "spaces": lambda: _asking(CHAT, 400, messages=[{"role": "user", "content": " " * 11 * MB}])(),
    "stop_tokens_for_each_choice": _asking(
        COMPLETIONS, 400, prompt="Hi", n=128, stop_token_ids=list(range(150_000)) * 4
    ),
    "fewer_stop_tokens_for_each_choice": _asking(
        COMPLETIONS, 200, prompt="Hi", n=128, stop_token_ids=list(range(30_000))
    ),
    "stop_strings_for_each_choice": _asking(
        COMPLETIONS, 200, prompt="Hi", n=128, max_tokens=4, stop=[f"{each:a>1024}" for each in range(256)]
    ),
    "prompt_logprobs_for_each_choice": _long(2000, 200, n=128, prompt_logprobs=20),
    "echoed_logprobs_for_each_choice": _long(1000, 200, n=128, echo=True, logprobs=5),
    "logprobs_of_a_long_prompt": _long(450_000, 400, prompt_logprobs=20),
    "long_prompt_for_each_choice": _long(250_000, 200, n=128, stream=True),
    "longer_prompt_for_each_choice": _long(450_000, 400, n=128, stream=True),
    "most_prompts": _long(4000, 200, prompts=1024, stream=True),
}
EVERY_KIND = MULTIPLIED | HOSTILE


class Toll(NamedTuple):
    statuses: list
    growth: dict  # bytes, by service


@contextlib.contextmanager
def besieged_server(folder, *flags):
    edit_json(write_chat_model(folder, "glm-5.2") / "config.json", max_position_embeddings=1 << 20)
    with running_server(
        folder, "--num-gpu-blocks-override", 70_000, *flags, env={"OMP_NUM_THREADS": "1"}
    ) as server:
        yield server


def _resident(process):
    """With the children in which a gateway builds grammars."""
    total = process.memory_info().rss
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline() != process.cmdline():  # until it execs, it shows its parent's memory
                total += child.memory_info().rss
    return total


def besiege(server, requests, cap=MOST_GROWTH):
    """Sends them all at once. A service that grows by more than `cap` is killed, as its cgroup would do."""
    processes = {name: psutil.Process(pid) for name, pid in server.pids().items() if name in SERVICES}
    before = {name: _resident(process) for name, process in processes.items()}
    growth, is_over = dict.fromkeys(before, 0), threading.Event()

    def watch():
        while not is_over.wait(0.02):
            for name, process in processes.items():
                growth[name] = max(growth[name], _resident(process) - before[name])
                if growth[name] > cap:
                    process.kill()
                    raise AssertionError(f"The {name} grew by {growth[name] // MB} MB.")

    def send(request):
        with CLIENT.stream("POST", server.url + request.path, content=request.body) as reply:
            if "event-stream" in reply.headers["content-type"]:
                time.sleep(2)
            else:
                for _ in reply.iter_raw():
                    pass
            return reply.status_code

    with ThreadPoolExecutor(len(requests) + 1) as threads:
        watching = threads.submit(watch)
        try:
            statuses = list(threads.map(send, requests))
        finally:
            is_over.set()
            watching.result()
    return Toll(statuses, growth)
