"""A replay answers as the model would have."""

import pytest

from tests.api.client import CHAT, HI, NO_THINKING, REPLAY, join_chunks
from tests.api.models import CONTEXT, TURN
from tests.gateway.toy import READ_FILE, function, user

TOOLS = [function(READ_FILE)]


def without_ids(value):
    if isinstance(value, dict):
        varying = ("id", "created", "prompt_tokens_details")
        return {key: without_ids(inner) for key, inner in value.items() if key not in varying}
    return list(map(without_ids, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(("max_tokens", "ended_by"), [(100, "eos"), (10, "length")])
def test_the_models_own_tokens_give_the_models_own_answer(agent, max_tokens, ended_by):
    request = {"messages": HI, "tools": TOOLS, "max_tokens": max_tokens, "return_token_ids": True}
    live = agent.ask(CHAT, **request)
    script = {"output": live["choices"][0]["token_ids"], "ended_by": ended_by}
    assert without_ids(agent.ask(REPLAY, **request, **script)) == without_ids(live)
    assert join_chunks(agent.events(REPLAY, **request, **script)) == agent.chat(**request)


def test_text_streams_token_by_token(agent):
    chunks = agent.events(REPLAY, messages=HI, output="abc", **NO_THINKING)
    assert [chunk["choices"][0]["delta"].get("content") for chunk in chunks] == ["", "a", "b", "c", None]


def test_reasoning_is_counted_in_usage(agent):
    usage = agent.ask(REPLAY, messages=HI, tools=TOOLS, output="".join(TURN[1:-1]))["usage"]
    assert usage["completion_tokens"] == len(TURN) - 1
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 2}


def test_the_context_binds_neither_prompt_nor_output(toy):
    text = "x" * (CONTEXT + 1)
    assert toy.chat(REPLAY, messages=[user(text)], output=text, **NO_THINKING)["content"] == text


def test_without_parallel_calls_the_turn_ends_at_the_second(agent):
    output = "".join(TURN[4:-1]) * 2
    message = agent.chat(REPLAY, tools=TOOLS, output=output, parallel_tool_calls=False)
    assert (len(message["tool_calls"]), message["finish_reason"]) == (1, "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
def test_the_parser_flag_chooses_qwens_format(guarded, stream):
    output = 'Hm.</think><tool_call>\n{"name": "files__read", "arguments": {"path": "a"}}\n</tool_call>'
    message = guarded.chat(REPLAY, stream, tools=TOOLS, output=output)
    assert message["tool_calls"] == [{"name": "files__read", "arguments": {"path": "a"}}]
    assert (message["reasoning"], message["content"]) == ("Hm.", None)
