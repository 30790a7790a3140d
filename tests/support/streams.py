"""Sixteen streams of every kind, whose answers do not depend on what happens to the server."""

import json
import threading
import time
from collections import defaultdict

import httpx

from tests.support.server import eventually

CLIENT = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_connections=None))


def sixteen_bodies(tokens):
    """Each runs for about `tokens` steps."""
    letters = {"type": "string", "pattern": f"^[a-z]{{{tokens}}}$"}
    shape = {
        "type": "object",
        "properties": {"text": letters},
        "required": ["text"],
        "additionalProperties": False,
    }
    tool = {"type": "function", "function": {"name": "write", "parameters": shape, "strict": True}}
    endless = {"ignore_eos": True, "max_tokens": tokens}
    answering = {"chat_template_kwargs": {"enable_thinking": False}, "max_tokens": tokens + 300}
    kinds = [
        answering | {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "write"}}},
        answering
        | {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": shape}}},
        # From its 21st character on, all text is held back as the start of the stop string.
        answering
        | {"structured_outputs": {"regex": f"[b-z]{{20}}a{{{tokens}}}b+"}, "stop": ["a" * tokens + "b"]},
        endless | {"n": 3},
        endless | {"logprobs": True, "top_logprobs": 2},
        endless | {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
        endless | {"temperature": 0},
        *(endless | {"temperature": 1, "top_k": 5 * kind} for kind in range(9)),
    ]
    return [
        {
            "messages": [{"role": "user", "content": f"{'Shared words. ' * 5}Number {seed}."}],
            "seed": seed,
            **kind,
        }
        for seed, kind in enumerate(kinds)
    ]


class Stream(threading.Thread):
    """`answer` is what was read, joined up, so it is the same however the server cut it into chunks."""

    def __init__(self, url, body, hang_up_after=None):
        super().__init__(daemon=True)
        self.answer = defaultdict(str)
        self.arrivals = []
        self.error = None  # an error event, a refusal or a broken connection
        self.done = False
        self._request = (f"{url}/v1/chat/completions", body)
        self._hang_up_after = hang_up_after
        self.start()

    def run(self):
        url, body = self._request
        try:
            with CLIENT.stream(
                "POST", url, json=body | {"stream": True, "stream_options": {"include_usage": True}}
            ) as reply:
                if reply.status_code != 200:
                    self.error = reply.read().decode()
                    return
                for line in _lines(reply):
                    if line == b"data: [DONE]":
                        self.done = True
                    elif line.startswith(b"data: "):
                        self._absorb(json.loads(line[6:]))
                    if len(self.arrivals) == self._hang_up_after:
                        return
        except httpx.TransportError as error:
            self.error = error

    def result(self):
        self.join()
        assert self.error is None and self.done, self.error
        return dict(self.answer)

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in zip(self.arrivals, self.arrivals[1:], strict=False))

    def _absorb(self, chunk):
        self.arrivals.append(time.monotonic())
        self.error = self.error or chunk.get("error", {}).get("message")
        if usage := chunk.get("usage"):
            self.answer["usage"] = f"{usage['completion_tokens']} {usage['completion_tokens_details']}"
        for choice in chunk.get("choices", ()):
            delta, calls = choice["delta"], choice["delta"].get("tool_calls", ())
            parts = {
                "content": delta.get("content"),
                "reasoning": delta.get("reasoning"),
                "name": "".join(call["function"].get("name", "") for call in calls),
                "arguments": "".join(call["function"].get("arguments", "") for call in calls),
                "logprobs": "".join(map(str, (choice.get("logprobs") or {}).get("content", ()))),
                "finish": choice["finish_reason"],
            }
            for part, text in parts.items():
                if text:
                    self.answer[choice["index"], part] += text


def _lines(reply):
    """Only a line feed ends a line of SSE; `iter_lines` would also cut at separators inside the text."""
    rest = b""
    for data in reply.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines


def start_streams(url, bodies):
    """Returns once all are under way: the tool call is half sent and the stop string half matched."""
    streams = [Stream(url, body) for body in bodies]

    def under_way():
        assert not any(stream.error for stream in streams), [stream.error for stream in streams]
        held_back = len(streams[2].answer.get((0, "content"), "")) == 20
        in_call = len(streams[0].answer.get((0, "arguments"), "")) > 20
        return held_back and in_call and all(len(stream.arrivals) > 2 for stream in streams)

    eventually(under_way, what="the streams")
    assert not any(stream.done for stream in streams)
    return streams


def results(streams):
    return [stream.result() for stream in streams]
