"""The official SDKs through two tool turns and an answer, on each protocol."""

import json

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.client import CHAT, HI, MESSAGES, RESPONSES
from tests.api.models import KEY, REMARK, THOUGHT, TOOL, VALUE
from tests.gateway.toy import READ_FILE, function

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
CHOICES = ["auto", "auto", "none"]  # the model would call for ever
ARGUMENTS = {KEY: VALUE}
ANTHROPIC_TOOL = {"name": TOOL, "description": "Read a file.", "input_schema": READ_FILE["parameters"]}
RESPONSES_TOOL = {"type": "function", "strict": False, **READ_FILE}


@pytest.fixture
def gpt(agent):
    """With strict validation, a reply that does not fit the SDK's types raises."""
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{agent.url}/v1", **options) as client:
        yield client


@pytest.fixture
def claude(agent):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=agent.url, **options) as client:
        yield client


def size_of_history(agent, turns, tool):
    """Tokens in the prompt after so many tool turns, if nothing of them was lost on the way."""
    call = function({"name": TOOL, "arguments": json.dumps(ARGUMENTS)})
    turn = [
        {"role": "assistant", "reasoning": THOUGHT, "content": REMARK, "tool_calls": [call]},
        {"role": "tool", "content": "Buy milk."},
    ]
    return agent.ask("/tokenize", messages=HI + turn * turns, tools=[function(tool)])["count"]


@both_ways
def test_chat_completions(agent, gpt, stream):
    history = [*HI]
    for turn, choice in enumerate(CHOICES):
        request = {
            "model": "served",
            "messages": history,
            "tools": [function(READ_FILE)],
            "tool_choice": choice,
        }
        if stream:
            with gpt.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                completion = events.get_final_completion()
        else:
            completion = gpt.chat.completions.create(**request)
        message = completion.choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, REMARK)
        assert completion.usage.prompt_tokens == size_of_history(agent, turn, READ_FILE)
        if choice == "none":
            assert (message.tool_calls, completion.choices[0].finish_reason) == (None, "stop")
            break
        [call] = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (TOOL, ARGUMENTS)
        assert completion.choices[0].finish_reason == "tool_calls"
        history += [message, {"role": "tool", "tool_call_id": call.id, "content": "Buy milk."}]


@both_ways
def test_messages(agent, claude, stream):
    history = [*HI]
    for turn, choice in enumerate(CHOICES):
        request = {"model": "served", "messages": history, "tools": [ANTHROPIC_TOOL]}
        counted = claude.messages.count_tokens(**request).input_tokens
        request |= {"max_tokens": 100, "tool_choice": {"type": choice}}
        if stream:
            with claude.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = claude.messages.create(**request)
        thinking, text, *uses = message.content
        assert (thinking.thinking, bool(thinking.signature), text.text) == (THOUGHT, True, REMARK)
        read = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert read == counted == size_of_history(agent, turn, READ_FILE)
        if choice == "none":
            assert (uses, message.stop_reason) == ([], "end_turn")
            break
        [use] = uses
        assert (use.name, use.input, message.stop_reason) == (TOOL, ARGUMENTS, "tool_use")
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Buy milk."}
        history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]


@both_ways
@pytest.mark.parametrize("stored", [False, True], ids=["resent", "stored"])
def test_responses(agent, gpt, stream, stored):
    history = {"input": [*HI]}
    for turn, choice in enumerate(CHOICES):
        request = {"model": "served", "tools": [RESPONSES_TOOL], "tool_choice": choice, "store": stored}
        if stream:
            with gpt.responses.stream(**request, **history) as events:
                response = events.get_final_response()
        else:
            response = gpt.responses.create(**request, **history)
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == (THOUGHT, REMARK)
        assert response.usage.input_tokens == size_of_history(agent, turn, READ_FILE | {"strict": False})
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
        if choice == "none":
            assert calls == []
            break
        [call] = calls
        assert (call.name, json.loads(call.arguments)) == (TOOL, ARGUMENTS)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Buy milk."}
        if stored:
            history = {"input": [result], "previous_response_id": response.id}
        else:
            history["input"] += [*response.output, result]


@pytest.mark.parametrize("max_tokens", [1, 3, 10, 100])
def test_every_reply_and_event_fits_the_sdks_types_wherever_it_is_cut(agent, max_tokens):
    request = {"messages": HI, "tools": [ANTHROPIC_TOOL], "max_tokens": max_tokens}
    Message.model_validate(agent.ask(MESSAGES, **request))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(agent.events(MESSAGES, **request))

    for tool in (RESPONSES_TOOL, {"type": "custom", "name": TOOL}):
        request = {"input": "Hi", "tools": [tool], "max_output_tokens": max_tokens}
        Response.model_validate(agent.ask(RESPONSES, **request))
        events = TypeAdapter(list[ResponseStreamEvent]).validate_python(agent.events(RESPONSES, **request))
        assert [event.sequence_number for event in events] == list(range(len(events)))

    request = {"messages": HI, "tools": [function(READ_FILE)], "max_tokens": max_tokens, "logprobs": True}
    assert agent.chat(CHAT, **request) == agent.chat(CHAT, stream=True, **request)


def test_errors_raise_the_sdks_own_exceptions(gpt, claude):
    with pytest.raises(openai.NotFoundError, match="other"):
        gpt.chat.completions.create(model="other", messages=HI)
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        claude.messages.create(model="served", messages=HI, max_tokens=-1)
