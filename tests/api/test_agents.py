"""What coding agents rely on, beyond the SDKs' plain use."""

import re

import pytest
import redis

from tests.api.client import CHAT, HI, MESSAGES, RESPONSES
from tests.api.models import AGENT_CONTEXT, KEY, REMARK, THOUGHT, TOOL, VALUE
from tests.gateway.toy import READ_FILE, assistant, function, user

TOO_LONG = [user("x" * AGENT_CONTEXT)]
BLOCK = 16


def test_overflow_has_the_words_that_each_agent_waits_for(agent):
    error = agent.refusal(CHAT, messages=TOO_LONG, stream=True)
    assert (error["code"], "maximum context length" in error["message"]) == ("context_length_exceeded", True)

    tokens = agent.ask(f"{MESSAGES}/count_tokens", messages=TOO_LONG)["input_tokens"]
    error = agent.refusal(MESSAGES, messages=TOO_LONG, max_tokens=1, stream=True)
    assert error["message"] == f"prompt is too long: {tokens} tokens > {AGENT_CONTEXT} maximum"

    assert agent.refusal(RESPONSES, input=TOO_LONG)["code"] == "context_length_exceeded"
    last = agent.events(RESPONSES, input=TOO_LONG)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def chat_turns(client):
    history = [user("Chat: read the notes.")]
    while True:
        reply = client.ask(CHAT, messages=history, tools=[function(READ_FILE)])
        yield reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        history += [reply["choices"][0]["message"], {"role": "tool", "content": "Buy milk."}]
        history.append({"role": "system", "content": f"{len(history)} messages so far."})


def claude_code_turns(client):
    history, tools = [user("Messages: read the notes.")], [{"name": TOOL, "input_schema": {}}]
    while True:
        lines = (f"x-anthropic-billing-header: cc_version=2; cch={len(history)};", "You are an agent.")
        system = [{"type": "text", "text": line} for line in lines]
        reply = client.ask(
            f"{MESSAGES}?beta=true", system=system, messages=history, tools=tools, max_tokens=99
        )
        cached = reply["usage"]["cache_read_input_tokens"]
        yield reply["usage"]["input_tokens"] + cached, cached
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "Buy milk."}
        history += [assistant(reply["content"]), user([result])]


def codex_turns(client):
    history, tools = [user("Responses: read the notes.")], [{"type": "custom", "name": TOOL}]
    while True:
        reply = client.events(RESPONSES, instructions="Act.", input=history, tools=tools, store=False)[-1]
        usage, output = reply["response"]["usage"], reply["response"]["output"]
        yield usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        result = {"type": "custom_tool_call_output", "call_id": output[-1]["call_id"], "output": "Buy milk."}
        history += [*output, result, {"role": "developer", "content": f"{len(history)} items so far."}]


@pytest.mark.parametrize("turns", [chat_turns, claude_code_turns, codex_turns])
def test_each_turn_finds_the_last_ones_prompt_in_the_cache(agent, turns):
    usage = turns(agent)
    prompt, cached = next(usage)
    for _ in range(10):
        earlier_prompt, earlier_cached = prompt, cached
        prompt, cached = next(usage)
        assert cached >= earlier_prompt // BLOCK * BLOCK
        assert cached > earlier_cached


def test_a_namespaced_tool_is_called_under_its_own_name(agent):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}]
    call = agent.ask(RESPONSES, input="Hi", tools=[*tools, {"type": "web_search"}])["output"][-1]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "files", "read")


def test_a_custom_tool_gets_raw_text(agent):
    events = agent.events(RESPONSES, input="Hi", tools=[{"type": "custom", "name": TOOL}])
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    call = events[-1]["response"]["output"][-1]
    assert (call["type"], call["input"], "".join(deltas)) == ("custom_tool_call", VALUE, VALUE)


def test_a_cut_call_is_never_handed_over_as_finished(agent):
    events = agent.events(
        RESPONSES, input="Hi", tools=[{"type": "function", **READ_FILE}], max_output_tokens=10
    )
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["type"] for item in done] == ["reasoning", "message"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.incomplete", done)

    message = agent.ask(MESSAGES, messages=HI, tools=[{"name": TOOL}], max_tokens=10)
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    assert message["stop_reason"] == "max_tokens"


def test_a_messages_stream_opens_and_closes_each_block_in_order(agent):
    events = agent.events(MESSAGES, messages=HI, tools=[{"name": TOOL}], max_tokens=99)
    steps = "".join(f"{event['type'].rpartition('_')[2]}{event.get('index', '')} " for event in events)
    blocks = "".join(f"start{index} (delta{index} )+stop{index} " for index in range(3))
    assert re.fullmatch(f"start {blocks}delta stop ", steps)
    fragments = [event["delta"].get("partial_json", "") for event in events if "delta" in event]
    assert "".join(fragments) == f'{{"{KEY}": "{VALUE}"}}'


def test_a_stop_sequence_is_named_and_spares_the_thinking(agent):
    message = agent.ask(MESSAGES, messages=HI, max_tokens=99, stop_sequences=["read", " now"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " now")
    assert (message["content"][0]["thinking"], message["content"][1]["text"]) == (THOUGHT, "Reading")


def test_the_parser_starts_where_the_prompt_ends(agent):
    def kinds(messages, **fields):
        content = agent.ask(MESSAGES, messages=messages, max_tokens=1, **fields)["content"]
        return [(block["type"], block.get("text") or block["thinking"]) for block in content]

    assert kinds(HI) == [("thinking", THOUGHT)]
    assert kinds(HI, thinking={"type": "disabled"}) == [("text", REMARK)]
    assert kinds([*HI, assistant("<think>")]) == [("thinking", THOUGHT)]
    assert kinds([*HI, assistant("<think>Hm.</think>")]) == [("text", REMARK)]


def test_a_response_is_stored_until_it_is_deleted(agent):
    response = agent.ask(RESPONSES, input="Hi", max_output_tokens=3)
    path = f"{RESPONSES}/{response['id']}"
    assert agent.get(path).json() == response
    assert agent.delete(path).json()["deleted"] is True
    assert (agent.get(path).status_code, agent.delete(path).status_code) == (404, 404)
    error = agent.refusal(RESPONSES, input="More", previous_response_id=response["id"])
    assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")


def test_stored_responses_expire_and_each_use_renews_the_conversation(agent):
    first = agent.ask(RESPONSES, input="Hi", max_output_tokens=3)["id"]
    with redis.from_url(agent.server.response_redis_url) as store:
        [key] = store.keys(f"*:response:{first}")
        assert 0 < store.ttl(key) <= 3600
        store.expire(key, 600)
        agent.ask(RESPONSES, input="More", previous_response_id=first, max_output_tokens=3)
        assert store.ttl(key) > 600


def test_nothing_is_stored_if_the_request_or_the_server_says_so(agent, guarded):
    for client, fields in ((agent, {"store": False}), (guarded, {})):
        response = client.ask(RESPONSES, input="Hi", max_output_tokens=1, **fields)
        assert response["store"] is False
        with redis.from_url(client.server.response_redis_url) as store:
            assert not store.keys(f"*:response:{response['id']}")
        assert client.refusal(RESPONSES, input="More", previous_response_id=response["id"])
