"""The fields and headers of replies that SDKs and evaluation clients read."""

import json

import anthropic
import pytest
from openai.types.chat import ChatCompletion

from tests.api.client import CHAT, COMPLETIONS, HI, MESSAGES, RESPONSES
from tests.api.models import AGENT_CONTEXT, REMARK, THOUGHT, TOOL, VALUE
from tests.gateway.toy import assistant, user
from tests.support.server import eventually


def test_a_full_context_is_not_max_tokens(agent):
    spare = AGENT_CONTEXT - agent.ask(f"{MESSAGES}/count_tokens", messages=[user("")])["input_tokens"]
    request = {"messages": [user("x" * (spare - 2))]}
    assert agent.ask(MESSAGES, **request, max_tokens=2)["stop_reason"] == "max_tokens"
    assert agent.ask(MESSAGES, **request, max_tokens=3)["stop_reason"] == "model_context_window_exceeded"


def test_a_messages_stream_starts_with_the_usage_that_it_ends_with(agent):
    request = {"messages": [user("Said twice. " * 9)], "max_tokens": 9}
    agent.ask(MESSAGES, **request)
    start, *_, ending, _ = agent.events(MESSAGES, **request)
    first, last = start["message"]["usage"], ending["usage"]
    assert first["cache_read_input_tokens"] == last["cache_read_input_tokens"] > 0
    assert (first["input_tokens"], start["message"]["content"]) == (last["input_tokens"], [])


def test_omitted_thinking_is_hidden_and_still_reaches_the_next_turn(agent):
    request = {"messages": HI, "max_tokens": 3, "thinking": {"type": "adaptive", "display": "omitted"}}
    content, events = agent.ask(MESSAGES, **request)["content"], agent.events(MESSAGES, **request)
    assert THOUGHT not in json.dumps([content, events])
    assert events[2]["delta"] == {"type": "signature_delta", "signature": content[0]["signature"]}
    counted = agent.ask(f"{MESSAGES}/count_tokens", messages=[*HI, assistant(content), *HI])["input_tokens"]
    assert (
        counted == agent.ask("/tokenize", messages=[*HI, assistant(REMARK, reasoning=THOUGHT), *HI])["count"]
    )


def test_anthropics_sdk_reads_the_models_and_the_request_id(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key="none", _strict_response_validation=True) as client:
        [model] = client.models.list()
        message = client.messages.create(model="served", messages=HI, max_tokens=1)
    assert (model.display_name, model.max_input_tokens) == ("served", AGENT_CONTEXT)
    assert message.id == f"msg_{message._request_id}"


@pytest.mark.parametrize(
    ("path", "prefix"), [(CHAT, "chatcmpl-"), (COMPLETIONS, "cmpl-"), (MESSAGES, "msg_")]
)
def test_a_replys_id_follows_the_requests(agent, path, prefix):
    body = {"messages": HI, "prompt": "Hi", "max_tokens": 1, "request_id": "from-body"}
    for headers, chosen in (({}, "from-body"), ({"X-Request-Id": "from-header"}, "from-header")):
        response = agent.post(path, json=body, headers=headers)
        assert (response.json()["id"], response.headers["x-request-id"]) == (prefix + chosen, chosen)
    assert "\n" not in agent.ask(path, **body | {"request_id": "a\nb"})["id"]


def test_requests_with_one_id_stay_apart_and_every_replys_id_is_logged(toy):
    with toy.opened(CHAT, messages=HI, request_id="same", max_tokens=40, ignore_eos=True) as lines:
        assert toy.ask(CHAT, messages=HI, request_id="same", max_tokens=2)["usage"]["completion_tokens"] == 2
        assert [line for line in lines if line][-1] == "data: [DONE]"
    stored = toy.ask(RESPONSES, input=HI, max_output_tokens=1, request_id="same")["id"]
    eventually(lambda: stored in toy.server.log, 30)
    assert toy.server.log.count("chatcmpl-same") == 2


@pytest.mark.parametrize(("most", "shown"), [(1, []), (2, []), (9, [REMARK, "<|user|>"])])
def test_hidden_reasoning_is_in_no_score_and_no_token_id(agent, most, shown):
    request = {"messages": HI, "include_reasoning": False, "logprobs": True, "return_token_ids": True}
    request |= {"max_tokens": most, "tool_choice": "none", "tools": [{"function": {"name": TOOL}}]}
    for replies in ([agent.ask(CHAT, **request)], agent.events(CHAT, **request)):
        choices = [reply["choices"][0] for reply in replies if reply["choices"][0]["logprobs"]]
        assert [each["token"] for choice in choices for each in choice["logprobs"]["content"]] == shown
        assert [token for choice in choices for token in choice["token_ids"]] == agent.tokenize(
            "".join(shown)
        )


def test_chat_calls_a_custom_tool_with_raw_text(agent):
    request = {"messages": HI, "tools": [{"type": "custom", "custom": {"name": TOOL}}]}
    [call] = ChatCompletion.model_validate(agent.ask(CHAT, **request)).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", TOOL, VALUE)
    deltas = [chunk["choices"][0]["delta"] for chunk in agent.events(CHAT, **request)]
    calls = [each for delta in deltas for each in delta.get("tool_calls", ())]
    assert (calls[0]["type"], "".join(each["custom"]["input"] for each in calls)) == ("custom", VALUE)


def test_chat_echoes_the_message_that_it_continues(toy):
    request = {"messages": [*HI, assistant("Well, ")], "continue_final_message": True, "echo": True}
    request |= {"structured_outputs": {"choice": ["yes"]}}
    assert toy.chat(**request)["content"] == toy.chat(stream=True, **request)["content"] == "Well, yes"
    reply = toy.ask(CHAT, messages=HI, echo=True, logprobs=True, return_prompt_text=True, max_tokens=0)
    assert reply["choices"][0]["message"]["content"] == ""
    assert len(reply["prompt_logprobs"]) == len(toy.tokenize(reply["prompt_text"]))


def test_a_prompt_is_truncated_to_its_last_or_first_tokens(agent):
    def echoed(**fields):
        return agent.complete(prompt="abcdef" * AGENT_CONTEXT, echo=True, max_tokens=0, **fields)["text"]

    assert echoed(truncate_prompt_tokens=4) == "cdef"
    assert echoed(truncate_prompt_tokens=4, truncation_side="right") == "abcd"
    assert agent.complete(prompt=[1, 2, 3], truncate_prompt_tokens=2)["prompt_token_ids"] == [2, 3]
    reply = agent.ask(CHAT, messages=[user("x" * AGENT_CONTEXT)], truncate_prompt_tokens=-1)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["message"]["reasoning"]) == (
        AGENT_CONTEXT,
        THOUGHT,
    )
    assert agent.refusal(CHAT, messages=HI, truncate_prompt_tokens=0)["param"] == "truncate_prompt_tokens"
