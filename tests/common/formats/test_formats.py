"""What holds for every format, and DeepSeek's and Llama's own rules. Expected values are model-labelled."""

import json
import random
import re
from itertools import pairwise

import pytest

from fourstroke.common.formats import BY_NUMBER, FORMATS, GLM, HERMES
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL, Decoding
from tests.common.formats.spellings import BY_PARSER, DSML, LLAMA, spell
from tests.common.formats.test_streaming import measure_work
from tests.detok.helpers import Message, gather, parse, stream, with_tools

EVERY_FORMAT = pytest.mark.parametrize("tool_format", BY_PARSER.values(), ids=BY_PARSER)
V3, V31 = BY_PARSER["deepseek_v3"], BY_PARSER["deepseek_v31"]
TOOLS = {"f": {"properties": {"s": {"type": "string"}}}, "function": {}}
CALL = ("f", {"s": "404", "n": 5})
SIGNS = [*'fs \n<>/"\\{}[],:;1`好🤔', "null", "<think>", "</think>", "```", "<tool_call>", "<|python_tag|>"]


def atoms_of(tool_format):
    """A format's markup, whole and in parts."""
    whole = spell(tool_format, CALL, ("function", {}))
    return [
        *SIGNS,
        whole,
        *re.findall(r"<[^<>]*>|\"\w+\"|\w+", whole),
        *(whole[:n] for n in range(9, 120, 9)),
    ]


def test_every_format_is_tested_and_has_a_number_of_its_own():
    assert set(BY_PARSER.values()) == set(FORMATS) == set(BY_NUMBER.values())
    assert (GLM.number, HERMES.number) == (1, 2)  # as release 0.1's gateways send them


@EVERY_FORMAT
def test_any_split_of_any_text_gives_the_same_message(tool_format):
    generator, atoms, calls = random.Random(1), atoms_of(tool_format), 0
    for _ in range(250):
        text = "".join(generator.choices(atoms, k=generator.randint(1, 10)))
        decoding = with_tools(
            TOOLS,
            tool_format,
            thinking=generator.choice([0, 0, THINKING_OPEN, THINKING_OPTIONAL]),
            stop=generator.sample(["\n\n", "s<", "null"], generator.randint(0, 1)),
            **{flag: generator.random() < 0.5 for flag in ("single_call", "trim_reasoning", "trim_content")},
        )
        data, cut = text.encode(), generator.random() < 0.3
        message = parse(text, decoding, cut)
        borders = sorted({0, len(data), *generator.choices(range(len(data)), k=len(data) // 6)})
        assert gather(stream([data[a:b] for a, b in pairwise(borders)], decoding, cut)) == message
        assert cut or message.cut_call is None
        if not (message.calls or message.cut_call or message.stop_string or decoding.thinking):
            assert message.content == (text.replace("<|python_tag|>", "") if tool_format is LLAMA else text)
        calls += len(message.calls)
    assert calls > 20


@EVERY_FORMAT
def test_calls_arrive_as_written(tool_format):
    generator, atoms = random.Random(2), [*SIGNS, *tool_format.openers, *tool_format.trailers]

    def text():
        return "".join(generator.choices(atoms, k=generator.randint(0, 5)))

    for _ in range(30):
        values = [None, True, 2**70, -1.5, [text(), {}], {text(): [text()]}]
        calls = [("f", {"s": text(), "v": generator.choice(values)}), ("function", {}), CALL]
        calls = generator.choices(calls, k=generator.randint(1, 3))
        for written in (spell(tool_format, *calls), tool_format.write_calls("", calls, str)):
            message = parse("Hm.</think>" + written, with_tools(TOOLS, tool_format, thinking=THINKING_OPEN))
            assert (message.reasoning, message.content, repr(message.calls)) == ("Hm.", "", repr(calls))


@EVERY_FORMAT
def test_a_cut_call_is_never_repaired_and_never_leaks(tool_format):
    text, decoding, opened = spell(tool_format, CALL), with_tools(TOOLS, tool_format), False
    for length in range(len(text) + 1):
        message = gather(stream([text[:length]], decoding, cut=True))
        opened = opened or message.cut_call is not None
        assert message.content == ("" if opened else text[:length])
        assert message.calls in ([], [CALL])
        if message.cut_call:
            with pytest.raises(json.JSONDecodeError):
                json.loads(message.cut_call[1])
    assert message.calls == [CALL]


@EVERY_FORMAT
def test_a_string_streams_in_linear_time(tool_format, monkeypatch):
    opening, decoding = (
        spell(tool_format, ("f", {"s": "@"})).partition("@")[0],
        with_tools(TOOLS, tool_format),
    )
    message = Message()
    for written, delta in enumerate(stream([opening, *"if a < b: c " * 9], decoding, cut=True)):
        message.add(delta)
        assert written - len(message.cut_call[1].partition(': "')[2]) <= 2
    for pieces in ([opening, "a <"], ["a", "\n"], ["", " "], ["", opening[:12]]):
        short, long = (measure_work([pieces[0], *pieces[1:] * n], decoding, monkeypatch) for n in (100, 400))
        assert long[0] < 4.2 * short[0] and long[1] < 4.2 * short[1]


@pytest.mark.parametrize("tool_format", [V3, V31, DSML, LLAMA])
def test_a_call_in_hermess_format_is_read_too(tool_format):
    assert parse(spell(HERMES, CALL), with_tools(TOOLS, tool_format)).calls == [CALL]


def parameter(key, is_string, text):
    attribute = f' string="{is_string}"' if is_string else ""
    return f'<｜DSML｜parameter name="{key}"{attribute}>{text}</｜DSML｜parameter>'


INVOKE = '<｜DSML｜invoke name="f">'
BEGIN = "<｜tool▁call▁begin｜>f<｜tool▁sep｜>"


@pytest.mark.parametrize(
    ("tool_format", "text", "arguments", "content"),
    [
        (V31, "Look." + spell(V3, CALL), CALL[1], "Look."),
        (V3, spell(V31, CALL) + "Done.", CALL[1], "Done."),
        (V31, BEGIN + "<｜tool▁call▁end｜>", {}, ""),
        (V31, BEGIN + '{"s": "a"<｜tool▁calls▁end｜>', {"s": "a"}, ""),
        (V3, BEGIN + '```json\n{"n": [1\n```<｜tool▁call▁end｜>', {"n": [1]}, ""),
        (DSML, "Look.\n\n" + spell(DSML, CALL), CALL[1], "Look."),
        (DSML, '<｜DSML｜invoke name="f" />', {}, ""),
        (DSML, INVOKE + parameter("n", "true", " 5\n") + "</｜DSML｜function_calls>", {"n": " 5\n"}, ""),
        (DSML, INVOKE + parameter("s", "false", "5") + parameter("n", "", "5"), {"s": "5", "n": 5}, ""),
        (DSML, INVOKE + parameter("n", "false", "NaN"), {"n": "NaN"}, ""),
        (DSML, INVOKE + parameter("s", "true", "</｜DSML｜parameter>."), {"s": "</｜DSML｜parameter>."}, ""),
        (DSML, INVOKE + "words</｜DSML｜invoke>", {}, "words"),
        (LLAMA, '\n{"type": "function", "name": "f", "arguments": {"n": 1}}', {"n": 1}, ""),
        (LLAMA, '{"parameters": {}, "name": "f"} Done.', {}, " Done."),
        (LLAMA, 'Look.\n<|python_tag|>{"name": "f"}', {}, "Look."),
    ],
)
def test_a_call_that_strays_from_its_format_is_still_read(tool_format, text, arguments, content):
    message = parse(text, with_tools(TOOLS, tool_format))
    assert (message.calls, message.content) == ([("f", arguments)], content)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "age": 36}',
        '{"name": "f", "age": 36}',
        '{"name": "Ada", "parameters": {}}',
        '{"example": {"name": "f", "parameters": {}}}',
        'Write {"name": "f", "parameters": {}}.',
    ],
)
def test_llamas_other_json_is_an_answer(text):
    assert parse(text, with_tools(TOOLS, LLAMA)) == parse(text, Decoding())


def test_llamas_tag_makes_a_call_of_any_name():
    assert parse("<|python_tag|>" + spell(LLAMA, ("g", {})), with_tools(TOOLS, LLAMA)).calls == [("g", {})]
