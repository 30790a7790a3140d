"""Any split gives the same message, nothing waits that need not, and work grows with the text."""

import json
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fourstroke.common.formats import GLM, HERMES
from fourstroke.common.scanning.scanner import Scanner
from fourstroke.v1.detok_pb2 import Decoding
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_LENGTH, Progress
from tests.detok.helpers import Message, decoder_of, gather, parse, stream, with_tools
from tests.detok.vocabularies import TAGS

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)

TOOLS = {
    "f": {"properties": {"s": {"type": "string"}, "o": {"type": ["string", "null"]}, "n": {"type": "array"}}}
}
OPENINGS = [f"<tool_call>f<arg_key>{key}</arg_key><arg_value>" for key in "sonx"]
JSON_OPENING = '<tool_call>{"name": "f", "arguments": {'
ATOMS = [
    *TAGS,
    *OPENINGS,
    JSON_OPENING,
    '<tool_call>{"arguments": {',
    '"name": "f"',
    "</arg_value></tool_call>",
]
ATOMS += [*'fs \n<>/"\\{}[],:1u好', "null", "u00e9", "</arg_", "x" * 31, "🤔"]
texts = st.lists(st.sampled_from(ATOMS), min_size=1, max_size=25).map("".join)
decodings = st.builds(
    with_tools,
    st.just(TOOLS),
    tool_format=st.sampled_from([GLM, HERMES, None]),
    thinking=st.integers(0, 2),
    stop=st.lists(st.sampled_from(["s<", "好🤔", "\n\n", "<tool_call>f", "null"]), max_size=2),
    include_stop_string=st.booleans(),
    single_call=st.booleans(),
)


def split(sequence, borders):
    borders = sorted({0, len(sequence), *(border % len(sequence) for border in borders)})
    return [sequence[start:end] for start, end in pairwise(borders)]


borders = st.lists(st.integers(0, 999), max_size=30)


@quick
@given(texts, decodings, st.booleans(), borders)
def test_any_split_into_tokens_gives_the_same_message(text, decoding, cut, borders):
    message = parse(text, decoding, cut)
    assert gather(stream(split(text.encode(), borders), decoding, cut)) == message
    assert cut or message.cut_call is None
    if not (message.calls or message.cut_call or message.stop_string or decoding.thinking):
        assert message.content == text


@quick
@given(texts, decodings, st.sampled_from([FINISH_END_TOKEN, FINISH_LENGTH]), borders, borders)
def test_what_is_sent_after_n_tokens_does_not_depend_on_their_grouping(
    text, decoding, finish, borders, groups
):
    pieces = split(text.encode(), borders)

    def history(chunks):
        decoder, message, tokens, reasoning, states = decoder_of(pieces, decoding), Message(), 0, 0, {}
        for chunk in chunks:
            delta = decoder.feed(Progress(tokens=chunk, finish=finish if chunk.stop == len(pieces) else None))
            message.add(delta)
            tokens, reasoning = tokens + len(delta.progress.tokens), reasoning + delta.reasoning_tokens
            states[tokens] = (repr(message), reasoning)
            if message.finish:
                return states
        raise AssertionError("The log has no finish.")

    log = range(len(pieces))
    assert history(split(log, groups)).items() <= history(split(log, log)).items()


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
values = st.recursive(
    scalars | texts, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


@settings(quick, max_examples=100)
@given(st.dictionaries(st.text(), values, max_size=3), st.sampled_from([None, 2]), st.booleans())
def test_json_arguments_arrive_as_written(arguments, indent, ascii_only):
    body = json.dumps({"name": "f", "arguments": arguments}, indent=indent, ensure_ascii=ascii_only)
    message = parse(f"<tool_call>\n{body}\n</tool_call>", with_tools(tool_format=HERMES))
    assert repr(message.calls) == repr([("f", arguments)])


@pytest.mark.parametrize("opening", [*(OPENINGS[index] for index in (0, 1, 3)), JSON_OPENING + '"s": "'])
def test_a_string_argument_streams_with_little_held_back(opening):
    decoding = with_tools(TOOLS, HERMES if "{" in opening else GLM)
    text = "if a < b: </arg_value> x </tool_call> " * 20
    message = Message()
    for written, delta in enumerate(stream([opening, *text], decoding, cut=True)):
        message.add(delta)
        assert written - len(message.cut_call[1].partition(': "')[2]) <= 64


def measure_work(pieces, decoding, monkeypatch):
    """Calls made, and characters that the scanner had to carry from one token to the next."""
    calls = carried = 0
    append = Scanner.append

    def watch_append(scanner, text):
        nonlocal carried
        append(scanner, text)
        carried += len(scanner._text)

    def count_call(*_event):
        nonlocal calls
        calls += 1

    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "append", watch_append)
        sys.setprofile(count_call)
        try:
            list(stream(pieces, decoding))
        finally:
            sys.setprofile(None)
    return calls, carried


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        ("", b"\xf0\x9f"),
        ("", "aaaa"),
        ("", "<tool_call>"),
        ("<tool_call>", "name"),
        (OPENINGS[0], "a</arg_value>"),
        (OPENINGS[0] + "</arg_value>", "  "),
        (OPENINGS[2], "[1, "),
        (JSON_OPENING + '"a": ', "["),
        ("", '<tool_call>{"arguments": {"a": "'),
    ],
)
def test_work_is_linear_in_the_output(opening, repeated, monkeypatch):
    decoding = with_tools(TOOLS, HERMES if "{" in f"{opening}{repeated}" else GLM)
    decoding.MergeFrom(Decoding(stop=["a" * 20 + "b"]))
    short, long = (
        measure_work([opening, *[repeated] * count], decoding, monkeypatch) for count in (200, 800)
    )
    assert long[0] < 4.2 * short[0]
    assert long[1] < 4.2 * short[1]


def test_a_200_kb_argument_arrives_whole_and_steadily():
    line = 'rows = [r for r in rows if r["a"] < 9]\n'
    deltas = list(stream([OPENINGS[0], *[line] * 5200, "</arg_value></tool_call>"], with_tools(TOOLS)))
    assert all(delta.pieces for delta in deltas[:-1])
    assert gather(deltas).calls == [("f", {"s": line * 5200})]
