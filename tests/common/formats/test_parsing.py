"""Rules that the shared cases leave open, and the JSON format. Expected values are model-labelled."""

import json

import pytest

from fourstroke.common.formats import GLM, HERMES
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL, Decoding
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_STOP_STRING
from tests.common.formats.spellings import DSML, spell
from tests.detok.helpers import gather, parse, stream, with_tools

STRING = {"type": "string"}
TOOLS = {"f": {"properties": {"s": STRING, "n": {"type": "integer"}}}}
OPEN_VALUE = "<tool_call>f<arg_key>s</arg_key><arg_value>"
TAG_CALL = OPEN_VALUE + "a;b</arg_value></tool_call>"
JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "a;b"}}\n</tool_call>'
BOTH = pytest.mark.parametrize(
    ("call", "settings"),
    [(TAG_CALL, {}), (JSON_CALL, {"tool_format": HERMES})],
    ids=["tags", "json"],
)
CALLED = ("f", {"s": "a;b"})


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (THINKING_OPEN, "never closed </think", "never closed </think", ""),
        (THINKING_OPTIONAL, "\n<think>a</think>b<think>", "a", "b<think>"),
        (THINKING_OPTIONAL, " a<think>b</think>", "", " a<think>b</think>"),
        (THINKING_OPTIONAL, "<thin", "", "<thin"),
        (None, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_starts_where_the_prompt_allows(thinking, text, reasoning, content):
    message = parse(text, Decoding(thinking=thinking))
    assert (message.reasoning, message.content) == (reasoning, content)


@pytest.mark.parametrize(
    ("thinking", "pieces", "count"),
    [
        (THINKING_OPEN, ["a", b"\xe4", b"\xbd\xa0", "</think>", "b"], 4),
        (THINKING_OPEN, ["a", "<tool_call>", "f", "</tool_call>"], 1),
        (THINKING_OPEN, ["a", "<tool_call>", "f"], 3),
        (THINKING_OPTIONAL, ["<think>", "a", "</", "think>", "b"], 4),
        (THINKING_OPTIONAL, ["<", "b"], 0),
    ],
)
def test_reasoning_tokens_include_its_tags_but_no_call(thinking, pieces, count):
    assert sum(delta.reasoning_tokens for delta in stream(pieces, with_tools(thinking=thinking))) == count


@BOTH
def test_a_call_is_a_call_in_a_code_fence_and_when_not_offered(call, settings):
    message = parse(f"```\n{call}\n```", with_tools({"other": {}}, **settings))
    assert (message.content, message.calls) == ("```\n\n```", [CALLED])


@BOTH
def test_a_call_ends_the_reasoning(call, settings):
    message = parse(f"Use `<tool_call>`.{call}</think>", with_tools(thinking=THINKING_OPEN, **settings))
    assert (message.reasoning, message.content, message.calls) == ("Use `<tool_call>`.", "", [CALLED])


@BOTH
def test_stop_strings_match_around_calls_but_not_in_or_between_them(call, settings):
    message = parse(f"x{call}\n{call}y;z", with_tools(stop=[";", "\n", "xy", "<tool_call>"], **settings))
    assert (message.content, message.calls, message.finish) == ("xy", [CALLED] * 2, FINISH_STOP_STRING)


@BOTH
def test_single_call_ends_the_turn_at_the_second(call, settings):
    deltas = list(stream([call, " and ", call, "more"], with_tools(single_call=True, **settings), cut=True))
    message = gather(deltas)
    assert (message.content, message.calls, message.cut_call) == (" and ", [CALLED], None)
    assert (len(deltas), message.finish) == (3, FINISH_END_TOKEN)


@BOTH
def test_a_cut_call_is_never_valid_json_and_never_content(call, settings):
    decoding, opened = with_tools(TOOLS, **settings), False
    for length in range(len(call)):
        message = parse(call[:length], decoding, cut=True)
        assert not message.calls
        opened = opened or message.cut_call is not None
        assert message.content == ("" if opened else call[:length])
        if opened:
            with pytest.raises(json.JSONDecodeError):
                json.loads(message.cut_call[1])
    assert opened


@pytest.mark.parametrize(
    ("rest", "arguments"),
    [
        ("", {}),
        ("s", {"s": ""}),
        ("s</arg_key><arg_value>so far</arg_va", {"s": "so far</arg_va"}),
        ("s</arg_key><arg_value>a</arg_value>\n", {"s": "a"}),
        ("s</arg_key><arg_value>a</tool_call>", {"s": "a</tool_call>"}),
        ("n</arg_key><arg_value>12", {"n": 12}),
        ("n</arg_key><arg_value>[1,", {"n": "[1,"}),
        (" n <arg_value>1</arg_value></tool_call>", {"n": 1}),
        ("s</arg_key>a</arg_value></tool_call>", {"s": "a"}),
        ("s</arg_key><arg_key>n</tool_call>", {"s": "", "n": ""}),
        ("s</arg_key><arg_value></arg_value> </arg_value> </tool_call>", {"s": "</arg_value> "}),
    ],
)
def test_an_open_or_malformed_tag_call_keeps_its_text(rest, arguments):
    message = parse("<tool_call>f<arg_key>" + rest, with_tools(TOOLS))
    assert (message.content, message.calls) == ("", [("f", arguments)])


LONG = "x" * 50


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, " 123456789012345678901234567890\n", 123456789012345678901234567890),
        ({"type": "integer"}, "true", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "[-Infinity]", "[-Infinity]"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "boolean"}, "True", "True"),
        ({"type": "object"}, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"type": ["string", "null"]}, " null", " null"),
        ({"type": ["string", "null"]}, '"a"', '"a"'),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "5.5", "5.5"),
        ({"oneOf": [STRING, {"type": "array"}]}, f'["{LONG}"]', [LONG]),
        ({"oneOf": [STRING, {"type": "array"}]}, "{}", "{}"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "5", "5"),
        ({"allOf": [{"$ref": "#/properties/k"}, STRING]}, "5", "5"),
        ({"$ref": "#/nowhere"}, "5", 5),
        ({"type": {"bad": []}, "anyOf": 7}, "5", 5),
        ({}, f'"{LONG}"', LONG),
        ({}, " " * 30 + "false", False),
        ({}, "1" * 50, int("1" * 50)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_types_a_value(schema, text, value):
    call = f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>"
    [(_, arguments)] = parse(call, with_tools({"f": {"properties": {"k": schema}}})).calls
    assert repr(arguments) == repr({"k": value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/a", "definitions": {"a": {"properties": {"s": STRING}}}},
        {"allOf": [{"properties": {"n": {}}}, {"properties": {"s": STRING}}]},
        {"anyOf": [{"properties": {"n": {}}}, {"properties": {"s": STRING}}]},
        {"additionalProperties": STRING},
        {"patternProperties": {"^s": STRING}, "additionalProperties": False},
    ],
)
def test_an_arguments_schema_is_found_wherever_it_is_declared(parameters):
    assert parse(OPEN_VALUE + "5", with_tools({"f": parameters})).calls == [("f", {"s": "5"})]


def test_an_endless_chain_of_references_leaves_a_value_untyped():
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}
    parameters = {"properties": {"s": {"$ref": "#/$defs/0"}}, "$defs": chain}
    assert parse(OPEN_VALUE + "5", with_tools({"f": parameters})).calls == [("f", {"s": 5})]


@pytest.mark.parametrize(
    ("body", "arguments", "content"),
    [
        ('{"name":"f"}</tool_call>', {}, ""),
        ('{"name": "f", "arguments": null}</tool_call>', {}, ""),
        ('{"arguments": {"a": [1, {"name": "g"}]}, "name": "f"}</tool_call>', {"a": [1, {"name": "g"}]}, ""),
        ('{"name": "f", "parameters": {"a": 1e2}}</tool_call>', {"a": 100.0}, ""),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}, ""),
        ('{"name": "f", "arguments": {"a": "</tool_call>}\\""}}</tool_call>', {"a": '</tool_call>}"'}, ""),
        ('{"name": "f", "arguments": {"a": "\n\\d\\u00e9\\user"}}</tool_call>', {"a": "\n\\dé\\user"}, ""),
        ('{"name": "f", "arguments": {a: NaN, "b": [1,],}}</tool_call>', {"a": "NaN", "b": [1]}, ""),
        ('{"name": "f", "arguments": {"a": [1</tool_call>after', {"a": [1]}, "after"),
        ('{"name": "f", "arguments": {"a": {"b": "so f', {"a": {"b": "so f"}}, ""),
        ('{"name": "f", "arguments": "words"}</tool_call>', {}, "words"),
        ('{"name": "f", "arguments": {}} and then', {}, "and then"),
    ],
)
def test_a_json_call_always_gives_one_object(body, arguments, content):
    message = parse("<tool_call>" + body, with_tools(tool_format=HERMES))
    assert (message.calls, message.content) == ([("f", arguments)], content)


@pytest.mark.parametrize(
    "body", ["f</tool_call>", '{"name": "two words"}', '{"a": 1}', '{"arguments": {"a": 1}}']
)
def test_json_without_a_name_stays_text(body):
    text = f"See <tool_call> {body}."
    assert parse(text, with_tools(tool_format=HERMES)).content == text


def test_a_false_start_does_not_swallow_the_end_of_the_reasoning():
    decoding = with_tools(tool_format=HERMES, thinking=THINKING_OPEN)
    message = parse('<tool_call>{"arguments": {"</think>Done.', decoding)
    assert (message.reasoning, message.content) == ('<tool_call>{"arguments": {"', "Done.")


@pytest.mark.parametrize("tool_format", [GLM, DSML], ids=["glm", "dsml"])
def test_a_string_inside_json_may_hold_the_end_of_a_call(tool_format):
    inner = spell(tool_format, ("g", {"a": "1", "b": "2"}))
    calls = [("f", {"n": [inner, "\\", {inner: '"'}], "s": "x"}), ("f", {"s": "y"})]
    assert parse(spell(tool_format, *calls), with_tools(TOOLS, tool_format)).calls == calls


def test_an_open_quote_in_broken_json_does_not_swallow_what_follows():
    calls = [("f", {"n": '["a', "s": 'x"'}), ("f", {"n": '{"b'}), ("f", {"s": "y"})]
    assert parse(spell(GLM, *calls), with_tools(TOOLS)).calls == calls


def test_a_cut_value_is_the_same_however_it_is_split():
    message = parse(
        "<tool_call>f<arg_key>n</arg_key><arg_value>" + "1" * 40 + "x", with_tools(TOOLS), cut=True
    )
    assert message.cut_call == ("f", '{"n": ')
