"""Random weights write nothing sensible, so whatever is valid here was made so by the mask."""

import json
import re

import jsonschema
import pytest

from tests.api.client import CHAT, HI, MESSAGES, NO_THINKING, RESPONSES
from tests.api.models import REMARK, THOUGHT
from tests.gateway.toy import READ_FILE, function

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 5},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"type": "array", "items": {"enum": ["C", "F"]}, "maxItems": 2},
    },
    "required": ["city", "days", "units"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
TOOLS = [function({"name": "forecast", "parameters": SCHEMA}), function({"name": "wait"})]
BUDGET = {"max_tokens": 600, "seed": 0, "top_p": 1}  # top_p would sort GLM's vocabulary at each step


def soon_done_thinking(client):
    """Makes </think> likely enough to come within a few tokens."""
    [close] = client.tokenize("</think>")
    return {"logit_bias": {close: 9 if close > 1000 else 2}, "temperature": 1}


@pytest.mark.parametrize("thinks", [False, True])
def test_a_schema_binds_after_the_reasoning_and_lets_the_turn_end(mostly_toy, thinks):
    switch = soon_done_thinking(mostly_toy) if thinks else NO_THINKING
    message = mostly_toy.chat(stream=thinks, response_format=FORMAT, **BUDGET, **switch)
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    assert (bool(message["reasoning"]), message["finish_reason"]) == (thinks, "stop")


def test_a_model_that_loves_whitespace_still_finishes_its_object(toy):
    blanks = dict.fromkeys(toy.tokenize(" \n\t"), 100) | dict.fromkeys(toy.tokenize("}"), 50)
    message = toy.chat(response_format={"type": "json_object"}, logit_bias=blanks, **BUDGET, **NO_THINKING)
    assert (json.loads(message["content"]), message["finish_reason"]) == ({}, "stop")


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}-[a-f]{2}"}, r"\d{3}-[a-f]{2}"),
        ({"choice": ["red", "grün"]}, "red|grün"),
        ({"grammar": 'root ::= "(" [0-9] ("+" | "-") [0-9] ")"'}, r"\(\d[+-]\d\)"),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
    ids=["regex", "choice", "grammar", "json"],
)
def test_structured_outputs(either, outputs, pattern):
    assert re.fullmatch(pattern, either.chat(structured_outputs=outputs, **BUDGET, **NO_THINKING)["content"])
    assert re.fullmatch(pattern, either.complete(prompt="Go", structured_outputs=outputs, **BUDGET)["text"])


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("choice", ["required", function({"name": "forecast"})], ids=["required", "named"])
def test_a_forced_call_is_valid_and_lets_the_turn_end(mostly_toy, choice, thinks):
    switch = soon_done_thinking(mostly_toy) if thinks else NO_THINKING
    message = mostly_toy.chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **BUDGET, **switch)
    [call] = message["tool_calls"]
    assert (message["content"], message["finish_reason"]) == (None, "tool_calls")
    if call != {"name": "wait", "arguments": {}} or choice != "required":
        jsonschema.validate(call["arguments"], SCHEMA)


def test_a_forced_call_is_written_in_the_models_own_format(toy, guarded):
    request = {"messages": HI, "tools": TOOLS, "tool_choice": function({"name": "forecast"}), **NO_THINKING}
    for client, opening in ((toy, "<tool_call>forecast<arg_key>"), (guarded, '{"name": "forecast", ')):
        [choice] = client.ask(CHAT, return_token_ids=True, **request, **BUDGET)["choices"]
        assert opening in client.ask("/detokenize", tokens=choice["token_ids"])["prompt"]
        jsonschema.validate(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]), SCHEMA)


def test_parallel_calls_are_allowed_only_if_asked_for(toy):
    eager = {"logit_bias": dict.fromkeys(toy.tokenize("<tool_call></tool_call>"), 100), "max_tokens": 20}
    request = {"tools": TOOLS[1:], "tool_choice": "required", **eager, **NO_THINKING}
    assert len(toy.chat(**request)["tool_calls"]) == 3
    assert len(toy.chat(**request, parallel_tool_calls=False)["tool_calls"]) == 1


def test_none_stops_a_model_that_wants_to_call(agent):
    message = agent.chat(tools=[function(READ_FILE)], tool_choice="none")
    assert message == {"reasoning": THOUGHT, "content": REMARK, "tool_calls": [], "finish_reason": "stop"}


def test_strict_overrules_the_argument_that_the_model_prefers(agent):
    parameters = {"type": "object", "properties": {"path": {"enum": ["a.txt"]}}, "required": ["path"]}
    for strict, path in ((False, "notes.txt"), (True, "a.txt")):
        tool = function(READ_FILE | {"parameters": parameters, "strict": strict})
        message = agent.chat(tools=[tool], **BUDGET)
        assert (message["content"], message["tool_calls"][0]["arguments"]) == (REMARK, {"path": path})


def test_messages_and_responses_take_schemas_too(toy):
    shape = {"type": "json_schema", "schema": SCHEMA}
    message = toy.ask(MESSAGES, messages=HI, output_config={"format": shape}, **BUDGET, **NO_THINKING)
    jsonschema.validate(json.loads(message["content"][0]["text"]), SCHEMA)
    response = toy.ask(RESPONSES, input="Hi", text={"format": shape}, reasoning={"effort": "none"}, seed=0)
    jsonschema.validate(json.loads(response["output"][0]["content"][0]["text"]), SCHEMA)


def test_a_bounded_string_closes_and_its_tools_serve_the_next_request(mostly_toy):
    note = {
        "type": "object",
        "properties": {"text": {"type": "string", "maxLength": 1000}},
        "required": ["text"],
    }
    tools = [function({"name": "note", "parameters": note, "strict": True})]
    tags = dict(zip(mostly_toy.tokenize("</arg_key><arg_value></arg_value>"), (50, 50, 100), strict=True))
    request = {"tools": tools, "seed": 0, "top_p": 1, **NO_THINKING}
    named = {"type": "function", "function": {"name": "note"}}
    for _ in range(2):
        message = mostly_toy.chat(tool_choice=named, logit_bias=tags, max_tokens=200, **request)
        assert [call["arguments"] for call in message["tool_calls"]] == [{"text": ""}]
        assert mostly_toy.chat(max_tokens=3, **request)["finish_reason"] == "length"
