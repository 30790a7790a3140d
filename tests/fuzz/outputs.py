"""A model's output goes through the reasoning parser, a format's call parser and the stop strings."""

import json
from itertools import pairwise

from fourstroke.common.formats import GLM, HERMES
from fourstroke.common.schema_types import type_of
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL, THINKING_UNSPECIFIED, Decoding
from tests.common.formats.spellings import BY_PARSER, LLAMA, spell
from tests.detok.helpers import gather, stream, with_tools
from tests.fuzz.values import ATOMS, CHARACTERS, WORDS, any_text, any_value, damage_text, read_cases

FORMATS = list(BY_PARSER.values())
NAMES = ["f", "read_file", "a.b-c", "function", "json", "名前", "0"]
KEYS = ["s", "path", "name", "arguments", "a b", "é", "$x", "<", "a\\b", "0"]
CASES = read_cases("output_parsing.json")
THINKING = [THINKING_UNSPECIFIED, THINKING_OPEN, THINKING_OPTIONAL]
_PROSE = [atom for atom in (*CHARACTERS, *WORDS) if atom not in "{;"]


def check_output(draw, shown):
    return draw.choice([_check_written_calls, _check_any_text, _check_any_text])(draw, shown)


def _check_written_calls(draw, shown):
    """What a template or the server writes for a message is read as that message."""
    tool_format, thinking = draw.choice(FORMATS), draw.choice(THINKING)
    calls = _draw_calls(draw, tool_format)
    thought = any_text(draw, _PROSE) if thinking else ""
    said = "" if tool_format is LLAMA else any_text(draw, _PROSE)
    if draw.random() < 0.5:
        text = said + spell(tool_format, *calls)
    else:
        text = tool_format.write_calls(said, calls, str)
    if thinking:
        text = f"{'<think>' * (thinking == THINKING_OPTIONAL)}{thought}</think>{text}"
    schemas = {
        name: {"properties": {key: {"type": type_of(value)} for key, value in arguments.items()}}
        for name, arguments in calls
    }
    decoding = with_tools(schemas, tool_format, thinking=thinking)
    shown += [text, decoding]
    message = _read(draw, text, decoding, cut=False)
    assert json.dumps(message.calls) == json.dumps(calls)  # Python holds 1, 1.0 and True equal
    assert (message.reasoning, message.content.strip()) == (thought, said.strip())
    return "written"


def _draw_calls(draw, tool_format):
    tags = tool_format.argument_tags

    def text(draw):
        # A bare value cannot hold its own end, which is its closing tag before further markup.
        drawn = any_text(draw, [*ATOMS, *_parts(tool_format)])
        return drawn.replace(tags.after_value, f"{tags.after_value}!") if tags else drawn

    return [
        (name, {key: any_value(draw, text=text) for key in draw.sample(KEYS, draw.randrange(4))})
        for name in draw.sample(NAMES, draw.randint(1, 3))
    ]


def _parts(tool_format):
    """All of a format's markup."""
    parts = [tool_format.before_name, tool_format.after_name, tool_format.after_arguments, tool_format.closer]
    return [*parts, *tool_format.openers, *(tool_format.argument_tags or ())[:4]]


def _check_any_text(draw, shown):
    """However broken the markup, arguments are JSON, and text that holds no call is all delivered."""
    tool_format = draw.choice([*FORMATS, None])
    written_in = draw.choice([tool_format or GLM] * 5 + [HERMES])
    atoms = [*ATOMS, *_parts(written_in) * 4, *NAMES, *KEYS, '"arguments": ', '"name": "f"', "</think>"]
    match draw.randrange(4):
        case 0:
            text = any_text(draw, atoms, 30)
        case 1 if written_in is GLM:
            text = damage_text(draw, draw.choice(CASES)["output"][:600], atoms)
        case _:
            calls = spell(written_in, *_draw_calls(draw, written_in))
            text = damage_text(draw, any_text(draw, atoms, 2) + calls + any_text(draw, atoms, 2), atoms)
    types = ["string", "integer", "number", "null", "boolean", "array", "object"]
    properties = {key: {"type": draw.sample(types, draw.randint(1, 2))} for key in draw.sample(KEYS, 6)}
    decoding = with_tools(
        {name: {"properties": properties} for name in NAMES[:5]},
        tool_format,
        thinking=draw.choice(THINKING),
        **{flag: draw.random() < 0.3 for flag in ("trim_reasoning", "trim_content", "single_call")},
    )
    cut = draw.random() < 0.3
    shown += [text, decoding.tool_format, decoding.thinking, cut]
    message = _read(draw, text, decoding, cut)
    assert cut or message.cut_call is None
    if message.calls or message.cut_call:
        return "calls"
    if not decoding.thinking and tool_format is not LLAMA:
        assert message.content == text
    if message.content:
        _check_stops(draw, shown, text, decoding, cut, message.content)
    return "text"


def _check_stops(draw, shown, text, decoding, cut, content):
    starts = draw.choices(range(len(content)), k=3)
    stops = [content[start : start + draw.randint(1, 9)] + draw.choice(["", "!"]) for start in starts]
    decoding.MergeFrom(Decoding(stop=stops, include_stop_string=draw.random() < 0.5))
    shown.append(stops)
    found = [(content.find(stop) + len(stop), content.find(stop)) for stop in stops if stop in content]
    end, start = min(found, default=(len(content), len(content)))
    message = _read(draw, text, decoding, cut)
    assert message.content == content[: end if decoding.include_stop_string else start]
    assert message.stop_string == content[start:end]


def _read(draw, text, decoding, cut):
    """The message, which is the same whole and split, even inside characters."""
    whole, data = gather(stream([text], decoding, cut)), text.encode()
    count = draw.choice([2, len(data) // 4, len(data) * 3])
    borders = sorted({0, len(data), *draw.choices(range(len(data) + 1), k=count)})
    assert gather(stream([data[start:end] for start, end in pairwise(borders)], decoding, cut)) == whole
    return whole
