"""Bodies within the default limits on bytes, values and depth that try to cost far more than their size.

`HOSTILE` maps a name to a function that gives a `Hostile`. The statuses hold with GLM-5.2's tokenizer and
template, and a context of 4,096 to 1,048,576 tokens.
"""

import json
from typing import NamedTuple

from fourstroke.gateway.protocol.jsontext import count_values
from fourstroke.gateway.settings import GatewaySettings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES, REPLAY = "/v1/messages", "/v1/responses", "/v1/chat/completions/replay"
MB = 1_000_000
# GLM-5.2's token of 512 spaces.
LONGEST_TOKEN = 112972
HI = [{"role": "user", "content": "Hi"}]
HOSTILE = {}


class Hostile(NamedTuple):
    path: str
    body: bytes
    status: int


def _hostile(path, status):
    """For a function that gives the body's fields, or its bytes."""

    def register(write):
        def make():
            if isinstance(body := write(), dict):
                fields = {"max_output_tokens" if path == RESPONSES else "max_tokens": 1} | body
                body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
            return Hostile(path, body, status)

        HOSTILE[write.__name__] = make
        return make

    return register


def _most(item):
    """As many as a body may have."""
    return [item] * (
        (GatewaySettings.max_json_values - 1000) // (count_values(json.dumps(item).encode(), MB) + 1)
    )


def _tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def _said(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def _called(*arguments):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [*HI, {"role": "assistant", "tool_calls": calls}]}


def _answer(schema):
    return {"messages": HI, "structured_outputs": {"json": schema}}


def _strict(schema):
    return {"messages": HI, "tools": [_tool("f", parameters=schema, strict=True)]}


# Reading the body.


@_hostile(CHAT, 400)
def halves_of_emoji():
    return b'{"messages": [{"role": "user", "content": "' + b"\\ud83d" * 10 * MB + b'"}]}'


@_hostile(CHAT, 400)
def backslashes_in_broken_json():
    return b'{"messages": "' + b"\\\\" * 30 * MB + b"\\ud83d"


@_hostile(CHAT, 400)
def most_messages():
    return {"messages": _most({"role": "user", "content": "a b c d e f g h i j k"})}


@_hostile(MESSAGES, 400)
def most_turns():
    return {"messages": _most({"role": "user", "content": "a b c d e f g h i j k"})}


@_hostile(RESPONSES, 400)
def most_items():
    return {"input": _most({"role": "user", "content": "a b c d e f g h i j k"})}


@_hostile(CHAT, 400)
def most_parts():
    return _said(_most({"text": "a b c d e f g h i j "}))


@_hostile(CHAT, 400)
def most_calls():
    return _called(*['{"a": 1, "b": 2, "c": 3, "d": 4}'] * 50_000)


@_hostile(COMPLETIONS, 400)
def most_token_ids():
    return {"prompt": [1000] * 4 * MB}


@_hostile(COMPLETIONS, 400)
def most_wrong_biases():
    return {"prompt": "Hi", "logit_bias": dict.fromkeys(map(str, range(500_000)), "")}


@_hostile(RESPONSES, 400)
def most_wrong_metadata():
    return {"input": "Hi", "metadata": dict.fromkeys(map(str, range(500_000)), 0)}


@_hostile(CHAT, 200)
def most_unknown_fields():
    return {"messages": HI} | dict.fromkeys(map(str, range(500_000)), "ab")


@_hostile(MESSAGES, 400)
def most_fields_of_an_unknown_block():
    return _said([{"type": "new"} | dict.fromkeys(map(str, range(500_000)), 0)])


@_hostile(MESSAGES, 400)
def long_type_of_an_unknown_block():
    return _said([{"type": "i" * 60 * MB}])


@_hostile(CHAT, 400)
def longest_integers():
    return json.dumps(_called({"a": [0]})).replace("0", ",".join(["9" * 4000] * 15_000)).encode()


@_hostile(CHAT, 400)
def most_fractions():
    return _called({"a": [1.2345678e-300] * 4 * MB})


@_hostile(CHAT, 400)
def arrays_inside_arguments():
    return _called('{"a":[' + "[]," * 5 * MB + "0]}")


@_hostile(CHAT, 400)
def arrays_inside_many_arguments():
    return _called(*['{"a":[' + "[]," * 2000 + "0]}"] * 10_000)


# Translating and rendering.


@_hostile(MESSAGES, 200)
def empty_texts_before_thoughts():
    return _said([{"text": ""}] * 65_000 + [{"type": "thinking"}] * 65_000, "assistant")


@_hostile(MESSAGES, 400)
def one_tool_added_again_and_again():
    tool = {"name": "f", "input_examples": [{"a": "b c " * 1000}] * 1000}
    return _said([{"type": "tool_addition", "tool": {"name": "f"}}] * 55_000) | {"tools": [tool]}


@_hostile(RESPONSES, 400)
def long_namespace_of_many_tools():
    members = [{"name": f"f{number}"} for number in range(2000)]
    return {"input": "Hi", "tools": [{"type": "namespace", "name": "n" * MB, "tools": members}]}


def _mentions(count, tools):
    references = [{"type": "tool_reference", "name": "f"}] * count
    return {"messages": [*HI, {"role": "tool", "content": references}], "tools": tools}


@_hostile(CHAT, 400)
def mentions_of_a_long_tool():
    return _mentions(10_000, [_tool("f", description="🤔" + "word " * 20_000, defer_loading=True)])


@_hostile(CHAT, 400)
def mentions_among_many_tools():
    return _mentions(100_000, [_tool(f"f{number}", defer_loading=True) for number in range(2048)])


@_hostile(RESPONSES, 200)
def many_turns_to_drop():
    return {
        "input": [{"role": "user", "content": "a b " * 40}] * 80_000,
        "truncation": "auto",
        "store": False,
        "stream": True,
    }


# Tokenizing. One emoji makes Python keep four bytes for each character of a text.


@_hostile(CHAT, 400)
def longest_message():
    return _said("🤔" + "word " * 13 * MB)


@_hostile(MESSAGES, 400)
def longest_message_in_parts():
    return _said([{"text": "🤔" + "word " * 200_000}] * 65)


@_hostile(CHAT, 400)
def longest_arguments():
    return _called(json.dumps({"a": "🤔" + "word " * 13 * MB}, ensure_ascii=False))


@_hostile(CHAT, 400)
def longest_description():
    return {"messages": HI, "tools": [_tool("f", description="🤔" + "word " * 13 * MB)]}


@_hostile(COMPLETIONS, 400)
def longest_prompt_of_special_tokens():
    return {"prompt": "<sop>ab" * 9 * MB}


@_hostile(COMPLETIONS, 400)
def longest_bad_word():
    return {"prompt": "Hi", "bad_words": ["<sop>ab" * 9 * MB]}


@_hostile("/tokenize", 400)
def four_tokens_for_each_character():
    return {"prompt": "\U00010348" * 12 * MB}


@_hostile("/tokenize", 200)
def most_tokens_with_their_names():
    return {"prompt": " é" * 2 * MB, "return_token_strs": True}


@_hostile("/tokenize", 400)
def one_long_word():
    return {"prompt": "a" * 12 * MB}


@_hostile(COMPLETIONS, 400)
def many_long_prompts():
    return {
        "prompt": [f"{number}" + "\U00010348" * 15_000 for number in range(1024)],
    }


@_hostile("/detokenize", 400)
def longest_tokens_to_spell():
    return {"tokens": [LONGEST_TOKEN] * 2 * MB}


@_hostile(REPLAY, 400)
def longest_tokens_to_replay():
    return {"messages": HI, "output": [LONGEST_TOKEN] * 200_000}


@_hostile(REPLAY, 400)
def replay_for_each_choice():
    return {"messages": HI, "output": [64] * 200_000, "n": 128}


@_hostile("/tokenize", 200)
def longest_word_that_is_read():
    return {"prompt": "\U00010348" * 320_000}


@_hostile(CHAT, 400)
def longest_prompt_that_is_rendered():
    return _said([{"text": "🤔" + "word " * 200_000}] * 16) | {"ignored": ["🤔" + "word " * 200_000] * 48}


@_hostile(REPLAY, 400)
def blanks_to_replay():
    return {"messages": HI, "output": " " * 2 * MB}


@_hostile(COMPLETIONS, 400)
def blanks_in_a_bad_word():
    return {"prompt": "Hi", "bad_words": [" " * 2 * MB]}


# Grammars.


@_hostile(CHAT, 400)
def references_into_a_long_list():
    return _answer({"anyOf": [{"$ref": "#/$defs/0"}] * 20_000, "$defs": [{"not": 0}] + [0] * 200_000})


@_hostile(CHAT, 400)
def unique_lists_of_a_long_enum():
    lists = [{"uniqueItems": True, "items": {"$ref": "#/$defs/a"}}] * 10_000
    return _answer({"allOf": lists, "$defs": {"a": {"anyOf": [{"enum": [0] * 200_000}]}}})


@_hostile(CHAT, 400)
def names_from_a_long_enum():
    records = [{"propertyNames": {"$ref": "#/$defs/a"}}] * 10_000
    return _answer({"allOf": records, "$defs": {"a": {"enum": [0] * 200_000}}})


@_hostile(CHAT, 400)
def arguments_that_share_a_long_enum():
    properties = {f"p{number}": {"$ref": "#/$defs/a"} for number in range(2000)}
    shared = {"type": "string", "enum": ["a"] * 200_000}
    return _strict({"properties": properties, "$defs": {"a": shared}})


@_hostile(CHAT, 400)
def arguments_times_conditions():
    return _strict({"required": [f"p{number}" for number in range(20_000)], "allOf": [{}] * 40_000})


@_hostile(CHAT, 200)
def doubling_references():
    levels = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2, "type": "object"} for n in range(40)}
    return _answer({"$ref": "#/$defs/0", "$defs": levels | {"40": {"anyOf": [{"required": ["a"]}, {}]}}})


@_hostile(CHAT, 400)
def product_of_alternatives():
    return _answer(
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
    )


@_hostile(CHAT, 400)
def product_of_enums():
    return _answer({"allOf": [{"enum": list(range(start, start + 50_000))} for start in (0, 1)]})


@_hostile(CHAT, 400)
def many_patterns_with_inner_anchors():
    return _answer({"anyOf": [{"pattern": f"a{number}$\\p{{L}}"} for number in range(30_000)]})


@_hostile(CHAT, 400)
def many_tools_that_cannot_be_enforced():
    schema = {"properties": {"a": {"enum": list(range(1700))}, "b": {"$ref": "#/properties/a"}}}
    schema["required"] = [" unwritable"]
    tools = [
        _tool(f"f{number}", parameters=schema | {"maxLength": number}, defer_loading=True)
        for number in range(2048)
    ]
    return {"messages": HI, "tools": tools, "tool_choice": "required"}


@_hostile(CHAT, 400)
def longest_gbnf():
    return {"messages": HI, "structured_outputs": {"grammar": "root ::= " + "[a] " * 250_000}}


@_hostile(CHAT, 400)
def gbnf_of_many_rules():
    rules = "".join(f"r{number} ::= r{number + 1}\n" for number in range(50_000))
    return {"messages": HI, "structured_outputs": {"grammar": f'root ::= r0\n{rules}r50000 ::= "a"'}}


@_hostile(CHAT, 400)
def doubling_terminals():
    terminals = "".join(f"T{number}: T{number + 1} T{number + 1}\n" for number in range(40))
    return {"messages": HI, "structured_outputs": {"grammar": f'start: T0\n{terminals}T40: "ab"'}}


@_hostile(CHAT, 400)
def wide_classes_of_either_case():
    return {"messages": HI, "structured_outputs": {"regex": "(?i)" + r"[\s\S]" * 10_000}}


@_hostile(CHAT, 400)
def wide_classes():
    return {"messages": HI, "structured_outputs": {"regex": r"\p{L}" * 150_000}}


@_hostile(CHAT, 400)
def unclosed_classes():
    return _answer({"pattern": "\\p{" * 100_000 + "[[:" * 100_000})


@_hostile(CHAT, 400)
def blank_lines_in_a_grammar():
    return {"messages": HI, "structured_outputs": {"grammar": "\n" * 500_000 + "?"}}


@_hostile(CHAT, 400)
def huge_divisor():
    return _answer({"type": "integer", "multipleOf": 2**31})


@_hostile(CHAT, 400)
def least_integer():
    return _answer({"type": "integer", "enum": [-(2**63)]})
