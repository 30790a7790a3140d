"""A grammar that is admitted is served to the end, however large its counts and however long the text."""

import itertools
import json
import random
import re
from pathlib import Path

import pytest
from llguidance import LLMatcher, LLTokenizer

from fourstroke.common.formats import HERMES
from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar
from fourstroke.gateway.inputs.constraints.loops import with_loops
from fourstroke.v1.detok_pb2 import THINKING_OPEN
from fourstroke.v1.request_pb2 import Request, Sampling
from tests.detok import vocabularies
from tests.gateway.inputs.constraints.test_constraints import (
    FORMATS,
    INTEGER,
    Model,
    call,
    closed,
    schema_format,
)

PROSE = re.sub(r"\s+", " ", (Path(__file__).parents[3] / "worker/gpl-3.0.txt").read_text()) * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(vocabularies.save(vocabularies.byte_level(), tmp_path_factory.mktemp("small")))


@pytest.fixture(scope="module")
def glm():
    """A mask tries every token, so only a real vocabulary makes the lexer grow as it does in use."""
    return Model(vocabularies.glm_checkpoint(), end_tokens=(154820, 154827, 154829))


def text(**limits):
    return {"type": "string", **limits}


def forcing(schema, **settings):
    tools = [Tool("f", closed({"s": schema}), strict=True)]
    return build_grammar(tools=tools, tool_choice="required", **settings)


@FORMATS
@pytest.mark.parametrize(("shortest", "longest"), [(0, 63), (0, 64), (100, 1000), (300, 300)])
def test_a_string_may_have_exactly_the_lengths_stated(model, tool_format, shortest, longest):
    grammar = forcing(text(minLength=shortest, maxLength=longest), tool_format=tool_format)
    value = ("é<b </arg_" if tool_format != HERMES else "") + PROSE
    for length in {0, max(shortest - 1, 0), shortest, longest, longest + 1}:
        written = model.may_write(grammar, call("f", tool_format, s=value[:length]))
        assert written == (shortest <= length <= longest)


BOUNDED = {
    "64": text(maxLength=64),
    "65,536": text(maxLength=65_536),
    "the largest safe integer": text(maxLength=2**53 - 1),
    "a minimum": text(minLength=10, maxLength=5000),
    "a pattern too": text(maxLength=5000, pattern="GENERAL"),
    "a counted pattern": text(pattern="^.{1,5000}$"),
    "or null": {"type": ["string", "null"], "maxLength": 5000},
    "or an array": {"anyOf": [text(maxLength=5000), {"type": "array"}]},
}


@FORMATS
@pytest.mark.parametrize("name", BOUNDED)
def test_a_bounded_string_closes_under_glms_vocabulary(glm, name, tool_format):
    grammar = forcing(BOUNDED[name], tool_format=tool_format, thinking=THINKING_OPEN)
    assert glm.may_write(grammar, "Hm.</think>" + call("f", tool_format, s=PROSE[:20]))


@pytest.mark.slow
@FORMATS
def test_prose_runs_to_a_max_length_of_65536(glm, tool_format):
    grammar = forcing(text(maxLength=65_536), tool_format=tool_format)
    assert glm.may_write(grammar, call("f", tool_format, s=PROSE[:65_536]))


def test_a_long_string_goes_on_after_a_resume(glm):
    tokens = glm.tokenizer.encode(call("f", s=PROSE[:65_536])).ids
    request = Request(end_tokens=glm.end_tokens, sampling=Sampling(grammar=forcing(text(maxLength=65_536))))
    glm.rules.add(0, request, tokens[:-20])
    for token in [*tokens[-20:], glm.end_tokens[0]]:
        assert glm.allowed()[token]
        assert glm.rules.advance(0, [token]) == ""


def test_counted_repeats_that_overlap_are_served(glm):
    grammar = build_grammar(structured_outputs={"regex": r"(.{0,80}\n?){1,20}"}, thinking=THINKING_OPEN)
    assert glm.may_write(grammar, "</think>" + PROSE[:200])


LONG = {
    "maxItems": ({"json": {"type": "array", "items": INTEGER, "maxItems": 10**5}}, json.dumps([1] * 700)),
    "a rule that ends in itself": (
        {"grammar": 'root ::= item root | item\nitem ::= "a" | "(" root ")"'},
        "a" * 5000,
    ),
    "wide alternatives": (
        {"grammar": 'start: "go" y\nx: "!"\ny: ' + " | ".join(f'"w{n}" x' for n in range(3000))},
        "gow2999!",
    ),
    "many questions": ({"choice": [f"q{n}?" for n in range(12_000)]}, "q5?"),
}


@pytest.mark.parametrize("name", LONG)
def test_long_lists_and_wide_choices(model, name):
    outputs, answer = LONG[name]
    assert model.may_write(build_grammar(structured_outputs=outputs), answer)


@pytest.mark.parametrize(
    ("demands", "cause"),
    [
        (
            {"tools": [Tool("f", closed({"s": text(minLength=20_001)}), strict=True)]},
            "minLength is over 20000",
        ),
        (
            {"response_format": schema_format({"properties": {str(n): INTEGER for n in range(2001)}})},
            "2000 optional properties",
        ),
        ({"response_format": schema_format(text(pattern="a?" * 10_001))}, "10000 optional parts"),
        ({"structured_outputs": {"regex": '"a?' * 10_001}}, "10000 optional parts"),
        ({"structured_outputs": {"grammar": "start: " + '"a"? ' * 10_001}}, "10000 optional parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_not_be_served_is_refused(demands, cause):
    with pytest.raises(ConstraintError, match=cause):
        build_grammar(**demands)


def random_body(generator, depth):
    def item():
        if depth and generator.random() < 0.3:
            return generator.choice(["({})", "[{}]", "({})?", "({})*"]).format(
                random_body(generator, depth - 1)
            )
        return generator.choice(['"a"', '"b"', "/c/", "x", "y"]) + generator.choice(["", "", "", "?", "+"])

    options = (
        " ".join(item() for _ in range(generator.randint(1, 3))) for _ in range(generator.randint(1, 3))
    )
    return (" | " if depth == 0 else generator.choice([" | ", " | ", " // x\n  | "][: depth + 1])).join(
        options
    )


def sentences(source, tokenizer):
    start, found = LLMatcher(tokenizer, source, log_level=0), set()
    assert not start.is_error(), start.get_error()
    for length in range(5):
        for letters in itertools.product(b"abc", repeat=length):
            state = start.deep_copy()
            if state.try_consume_tokens(list(letters)) == length and state.is_accepting():
                found.add(letters)
    return found


def test_loops_have_the_language_of_the_rules_that_they_replace():
    generator, tokenizer, rewritten = random.Random(0), LLTokenizer("byte"), 0
    for _ in range(60):
        rules = "".join(f'{name}: {random_body(generator, 2)} | "b"\n' for name in "xy")
        source = "start: x\n" + rules
        if (looped := with_loops(source)) != source:
            rewritten += 1
            assert sentences(looped, tokenizer) == sentences(source, tokenizer), source
    assert rewritten > 20
