"""What Responses have beyond a plain turn: references, summaries, scores, truncation and built-in tools."""

import json

import pytest
import redis
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.client import CHAT, HI, RESPONSES
from tests.api.models import AGENT_CONTEXT, REMARK, THOUGHT, TOOL
from tests.gateway.toy import READ_FILE, assistant, function, user

TOOLS = [{"type": "function", **READ_FILE}]
EVENTS = TypeAdapter(list[ResponseStreamEvent])
SCORED = {"include": ["message.output_text.logprobs"]}


def count(client, **body):
    return client.ask(f"{RESPONSES}/input_tokens", **body)["input_tokens"]


def streamed(client, **body):
    """The response, and the events that have added up to it."""
    events = client.events(RESPONSES, **body)
    EVENTS.validate_python(events)
    response = events[-1]["response"]
    done = [event for event in events if event["type"] == "response.output_item.done"]
    assert [(event["output_index"], event["item"]) for event in done] == list(enumerate(response["output"]))
    return response, events


def deltas(events, stem, field="delta"):
    return [event[field] for event in events if event["type"] == f"response.{stem}.delta"]


def test_a_reference_reads_as_the_item_and_renews_its_response(agent):
    first = agent.ask(RESPONSES, input=HI, tools=TOOLS)
    assert count(agent, input=HI, tools=TOOLS) == first["usage"]["input_tokens"]
    [asked] = agent.get(f"{RESPONSES}/{first['id']}/input_items").json()["data"]
    thought, remark, call = first["output"]
    references = [
        {"type": "item_reference", "id": asked["id"]},
        {"type": "reasoning", "id": thought["id"], "summary": []},
        {"id": remark["id"]},
        {"type": "item_reference", "id": call["id"]},
    ]
    with redis.from_url(agent.server.response_redis_url) as store:
        [key] = store.keys(f"*:response:{first['id']}")
        store.expire(key, 600)
        agent.get(f"{RESPONSES}/{first['id']}/input_items")
        assert store.ttl(key) <= 600
        assert count(agent, input=references) == count(agent, input=[*HI, *first["output"]])
        assert store.ttl(key) > 600

    agent.delete(f"{RESPONSES}/{first['id']}")
    assert call["id"] in agent.refusal(RESPONSES, 404, input=references)["message"]
    assert count(agent, input=[*HI, references[1]]) == count(agent, input=HI)


def test_references_cannot_multiply_past_the_limit_on_a_body(agent):
    padded = user("Hi") | {
        "content": [{"type": "padded", "encrypted_content": "", "a": 1, "id": "x" * 10**6}]
    }
    first = agent.ask(RESPONSES, input=[padded], max_output_tokens=1)
    [asked] = agent.get(f"{RESPONSES}/{first['id']}/input_items").json()["data"]
    assert "--max-body-bytes" in agent.refusal(RESPONSES, 413, input=[{"id": asked["id"]}] * 70)["message"]


def test_input_items_list_the_conversation_in_pages(agent):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    first = agent.ask(RESPONSES, input=[user([{"type": "input_text", "text": "Hi"}, image])], tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Milk."}
    later = [result, {"role": "developer", "content": "Hurry."}]
    path = (
        f"{RESPONSES}/{agent.ask(RESPONSES, input=later, previous_response_id=first['id'])['id']}/input_items"
    )

    page = agent.get(path, params={"order": "asc"}).json()
    ResponseItemList.model_validate(page)
    items = page["data"]
    assert (items[1:4], items[4]["output"], items[5]["role"]) == (first["output"], "Milk.", "developer")
    assert (len(items), page["has_more"], "AAAA" in json.dumps(page)) == (6, False, False)
    page = agent.get(path, params={"limit": 2, "after": items[4]["id"]}).json()
    assert (page["data"], page["last_id"], page["has_more"]) == ([items[3], items[2]], items[2]["id"], True)
    for name, value in (("limit", 0), ("after", "msg_1"), ("order", "up")):
        assert agent.get(path, params={name: value}).json()["error"]["param"] == name
    assert agent.get(f"{RESPONSES}/resp_{'0' * 32}/input_items").status_code == 404


def test_reasoning_is_summarised_and_sealed_if_asked_for(agent):
    plain = agent.ask(RESPONSES, input=HI)["output"][0]
    assert (plain["summary"], "encrypted_content" in plain) == ([], False)
    response, events = streamed(
        agent, input=HI, reasoning={"summary": "auto"}, include=["reasoning.encrypted_content"]
    )
    thought = response["output"][0]
    assert deltas(events, "reasoning_summary_text") == [thought["summary"][0]["text"]] == [THOUGHT]
    sealed = {"type": "reasoning", "encrypted_content": thought["encrypted_content"]}
    assert count(agent, input=[*HI, sealed]) == count(agent, input=[*HI, plain]) > count(agent, input=HI)


def test_hidden_reasoning_is_kept_for_the_next_turn_but_never_shown(agent):
    response, events = streamed(agent, input=HI, include_reasoning=False, max_output_tokens=3, **SCORED)
    following = agent.ask(RESPONSES, input=HI, previous_response_id=response["id"])
    assert THOUGHT not in json.dumps(events) + agent.get(f"{RESPONSES}/{following['id']}/input_items").text
    whole = [*HI, assistant(REMARK, reasoning=THOUGHT), *HI]
    assert following["usage"]["input_tokens"] == agent.ask("/tokenize", messages=whole)["count"]


def test_logprobs_are_those_of_the_messages_own_tokens(agent):
    by_chat = agent.ask(CHAT, messages=HI, tools=[function(READ_FILE)], logprobs=True, top_logprobs=2)
    expected = [each for each in by_chat["choices"][0]["logprobs"]["content"] if each["token"] == REMARK]
    request = {"input": HI, "tools": TOOLS, "top_logprobs": 2, **SCORED}
    response, events = streamed(agent, **request)
    assert deltas(events, "output_text", "logprobs") == [expected]
    for each in (response, agent.ask(RESPONSES, **request)):
        assert each["output"][1]["content"][0]["logprobs"] == expected


def test_logprobs_cover_characters_that_take_several_tokens(toy):
    request = {"input": HI, "reasoning": {"effort": "none"}, "structured_outputs": {"choice": ["好 <a é"]}}
    for response in (streamed(toy, **request, **SCORED)[0], toy.ask(RESPONSES, **request, **SCORED)):
        scored = response["output"][0]["content"][0]["logprobs"]
        assert bytes(byte for each in scored for byte in each["bytes"]).decode() == "好 <a é"


def test_truncation_drops_the_oldest_turns(agent):
    turns = [message for n in range(9) for message in (user(f"{n}" * 400), assistant("Noted."))]
    request = {"instructions": "Act.", "input": [*turns, *HI], "max_output_tokens": 300}
    assert agent.refusal(RESPONSES, **request)["code"] == "context_length_exceeded"
    response = agent.ask(RESPONSES, **request, truncation="auto")
    expected = count(agent, instructions="Act.", input=[*turns[-8:], *HI])
    assert response["usage"]["input_tokens"] == count(agent, **request, truncation="auto") == expected
    assert response["truncation"] == "auto"
    assert agent.refusal(RESPONSES, input="x" * AGENT_CONTEXT, truncation="auto")["param"] == "input"


@pytest.mark.parametrize("kind", ["shell", "local_shell", "apply_patch"])
def test_a_builtin_tool_is_called_in_its_own_shape(toy, kind):
    choice = "required" if kind == "local_shell" else {"type": kind}
    closers = {
        toy.tokenize(name)[0]: bias for name, bias in (("</arg_value>", 40), ("]", 10), ("</tool_call>", 30))
    }
    request = {"input": HI, "tools": [{"type": kind}], "tool_choice": choice, "logit_bias": closers}
    request["parallel_tool_calls"] = False
    response, events = streamed(
        toy, **request, reasoning={"effort": "none"}, temperature=0, max_output_tokens=150
    )
    [call] = Response.model_validate(response).output
    assert (call.type, call.status) == (f"{kind}_call", "completed")
    assert events[2]["item"] == response["output"][0] | {"status": "in_progress"}


def test_a_tool_that_a_search_found_stays_callable_in_a_stored_conversation(agent):
    search = [{"type": "tool_search", "execution": "client"}]
    found = [
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "files"}},
        {"type": "tool_search_output", "call_id": "s", "tools": [{"type": "custom", "name": TOOL}]},
    ]
    first = agent.ask(RESPONSES, input=[*HI, *found], tools=search)
    second = agent.ask(RESPONSES, input=HI, tools=search, previous_response_id=first["id"])
    assert [each["output"][-1]["type"] for each in (first, second)] == ["custom_tool_call"] * 2


def test_what_a_search_finds_leaves_glms_prefix_as_it_was(glm):
    request = {"tools": [{"type": "tool_search", "execution": "client"}], "max_output_tokens": 1}
    asked = [user("Find a tool. " * 40)]
    before = glm.ask(RESPONSES, input=asked, **request)["usage"]
    found = {"type": "tool_search_output", "tools": [{"name": "book", "description": "Word. " * 50}]}
    after = glm.ask(RESPONSES, input=[*asked, found], **request)["usage"]
    assert after["input_tokens"] > before["input_tokens"] + 100
    assert after["input_tokens_details"]["cached_tokens"] >= before["input_tokens"] - 64
