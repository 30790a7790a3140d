"""One request's failure, size or slowness is its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.client import (
    COMPLETIONS,
    HI,
    MESSAGES,
    NO_THINKING,
    REPLAY,
    RESPONSES,
    join_chunks,
    read_events,
)
from tests.api.models import LINE, PAGE, TURN
from tests.gateway.toy import READ_FILE, function, user
from tests.support.server import eventually

NEIGHBOUR = {"prompt": "Next door", "max_tokens": 60, "seed": 2, "ignore_eos": True, "presence_penalty": 1}
# The markers that faults/sitecustomize.py waits for.
FAULTS = {
    "sampling": {"presence_penalty": -0.8125},
    "grammar": {"stop_token_ids": [7], "structured_outputs": {"regex": "[a-z]{20}"}},
    "parsing": {"stop": ["fault in parsing"]},
}


@pytest.mark.parametrize("stage", FAULTS)
def test_a_request_that_raises_fails_alone(toy, stage):
    expected = toy.complete(**NEIGHBOUR)["token_ids"]
    victim = {"prompt": "Go", "max_tokens": 500, "ignore_eos": True, **FAULTS[stage]}
    with toy.opened(COMPLETIONS, return_token_ids=True, **NEIGHBOUR) as neighbour:
        assert toy.events(COMPLETIONS, **victim)[-1]["error"]["type"] == "server_error"
        assert toy.refusal(COMPLETIONS, 500, **victim)["type"] == "server_error"
        chunks = read_events(neighbour)
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected


def test_a_failure_ends_each_protocols_stream_with_its_own_event(toy):
    fault = {"ignore_eos": True, **FAULTS["sampling"]}
    assert toy.events(MESSAGES, messages=HI, max_tokens=99, **fault)[-1]["error"]["type"] == "api_error"
    assert toy.events(RESPONSES, input="Hi", **fault)[-1]["type"] == "response.failed"


def test_a_grammar_that_takes_long_to_compile_blocks_nobody(toy, tmp_path):
    gate = tmp_path / "compiling"  # the worker makes this file, and compiles on when it has gone
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(toy.complete, prompt="Go", structured_outputs={"choice": [f"gate:{gate}:"]})
        eventually(lambda: gate.exists() or slow.done())
        try:
            assert toy.complete(prompt="Go", structured_outputs={"choice": ["other"]})["text"] == "other"
            assert not slow.done()
        finally:
            gate.unlink()
        assert slow.result()["text"].startswith("gate:")


def test_streams_are_served_while_a_million_tokens_render(mostly_toy):
    huge = [user(" ".join(f"w{n} x" for n in range(220_000)))]
    with ThreadPoolExecutor() as pool:
        counting, served = pool.submit(mostly_toy.ask, f"{MESSAGES}/count_tokens", messages=huge), 0
        while not counting.done():
            mostly_toy.events(REPLAY, messages=HI, output="Hm.")
            served += 1
    assert counting.result()["input_tokens"] > 1_000_000
    assert served > 15  # a blocked gateway would fit in the few that it meets before it has the whole body


def test_a_200_kb_argument_streams_as_it_is_written(agent):
    output = "".join(TURN[4:10]) + LINE * 5200 + "</arg_value></tool_call>"
    chunks = agent.events(REPLAY, messages=HI, tools=[function(READ_FILE)], output=output)
    assert join_chunks(chunks)["tool_calls"][0]["arguments"] == {"path": LINE * 5200}
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert max(len(call["function"]["arguments"]) for call in calls) == len(json.dumps(LINE)) - 2


def test_a_run_of_invalid_bytes_streams_steadily(toy):
    continuation = toy.tokenize("é")[1]
    chunks = toy.events(REPLAY, messages=HI, output=[continuation] * 2000, **NO_THINKING)
    assert [chunk["choices"][0]["delta"].get("content") for chunk in chunks[1:-1]] == ["\ufffd"] * 2000


def test_a_reader_that_stalls_delays_nobody_and_loses_nothing(agent):
    request = {"messages": HI, "output": agent.tokenize(PAGE) * 16_000, **NO_THINKING}  # overfills any socket
    with agent.opened(REPLAY, **request) as stalled:
        assert agent.chat(REPLAY, **request)["finish_reason"] == "stop"
        assert agent.chat(stream=True, max_tokens=3)["finish_reason"] == "length"
        chunks = read_events(stalled)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == PAGE * 16_000
