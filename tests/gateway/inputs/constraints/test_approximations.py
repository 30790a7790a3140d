"""Schemas as zod and pydantic generate them. pydantic and Python's re judge what is let through."""

import enum
import itertools
import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from fourstroke.common.formats import GLM
from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar
from fourstroke.gateway.inputs.constraints.patterns import enforceable_patterns
from tests.common.formats.spellings import DSML, spell
from tests.detok import vocabularies
from tests.detok.helpers import with_tools
from tests.gateway.inputs.constraints.test_constraints import INTEGER, STRING, Model, closed, schema_format

WORDS = ["".join(each) for count in range(5) for each in itertools.product("ab.-1", repeat=count)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(vocabularies.save(vocabularies.byte_level(), tmp_path_factory.mktemp("small")))


def matches(*patterns):
    return {word for word in WORDS if all(re.search(pattern, word) for pattern in patterns)}


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a.]+$",
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?=.*a)(?=.*\d)(?=.{1,3}$).+$",
        r"^(?!-)[a-z-]+(?<!-)$",
        r"^(?!ab$|b\.|$).*(?<=1|a)$",
        r"^(?!.*b)(?!\d+$)(?!.*[^a1]$)",
        r"^[(?=]a\(?=$|b",
    ],
)
def test_look_around_at_the_ends_is_kept_exactly(pattern):
    assert matches(*enforceable_patterns(pattern)) == matches(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^a(?!b).+$",
        r"^(?!a)b|a",
        r"^(?=a)a|b",
        r"(?!a).",
        r"^(?!(a|b)1)",
        r"^(a|b)\1$",
        r"\ba\b",
        r"^(a$|b)1",
    ],
)
def test_what_is_left_out_bars_no_match(pattern):
    assert matches(*enforceable_patterns(pattern)) >= matches(pattern)
    assert build_grammar(response_format=schema_format(STRING | {"pattern": pattern}))


def text(pattern, **more):
    return STRING | {"pattern": pattern, **more}


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER, **more}


def unique(items):
    return {"type": "array", "uniqueItems": True, "items": items}


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
DECIMAL = {"anyOf": [{"type": "number"}, text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]}
# A schema, values that it allows, and values that it does not.
VALUES = {
    "email": (text(EMAIL, format="email"), ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a"]),
    "duration": (text(DURATION, format="duration"), ["P1DT2H"], ["P", "P1DT"]),
    "decimal": (DECIMAL, [1.5, "+1."], [".", "", "x"]),
    "password": (text(r"^(?=.*[A-Z])(?=.*\d).+$", maxLength=4), ["a1B"], ["ab1", "AB", "Abcd1"]),
    "two anchors": (text("^a|b$"), ["ax", "xb"], ["xa", "bx"]),
    "ECMAScript": (text(r"^{[a[]+[^]}$"), ["{a[\n}"], ["{b.}"]),
    "named keys": (record({"enum": ["a", "b"]}, minProperties=1), [{"b": 1}], [{"c": 1}, {"a": "x"}]),
    "all keys": (record({"anyOf": [{"const": "a"}]}, required=["a"]), [{"a": 1}], [{}]),
    "named among declared": (
        closed(
            {"a": INTEGER, "b": INTEGER},
            required=[],
            propertyNames={"enum": ["b"]},
            additionalProperties=False,
        ),
        [{"b": 1}],
        [{"a": 1}],
    ),
    "patterned keys": (record(text(r"^x\d$")), [{"x1": 1, "x2": 2}], [{"y": 1}, {"x1": "a"}]),
    "dated keys": (record({"format": "date"}), [{"2024-02-29": 1}], [{"today": 1}]),
    "short keys": (record({"maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
    "overlap": ({"oneOf": [closed({"a": INTEGER}), closed({"b": INTEGER})]}, [{"a": 1}, {"b": 1}], [{}]),
    "a set": (unique(INTEGER), [[1, 2]], [["a"]]),
    "a small set": (unique({"enum": ["a", "b", "c"]}), [[], ["c", "a"]], [["a", "a"]]),
    "undefined": ({"anyOf": [{"not": {}}, INTEGER]}, [1], [[]]),
    "just above 0": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0]),
    "just below -1": ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1]),
    "round numbers": (INTEGER | {"multipleOf": 10**7}, [2 * 10**7], [10**6]),
    "int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62)], [2**63]),
    "float64": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [6.02e23], [[]]),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_generated_schema_is_enforced_in_answers_and_strict_calls(model, name):
    schema, good, bad = VALUES[name]
    grammar = build_grammar(response_format=schema_format(schema))
    assert [value for value in good + bad if model.may_write(grammar, json.dumps(value))] == good
    for tool_format in (GLM, DSML):
        tools = [Tool("f", closed({"v": schema}), strict=True)]
        grammar = build_grammar(tools=tools, named_tool="f", tool_format=tool_format)
        assert [
            v for v in good + bad if model.may_write(grammar, spell(tool_format, ("f", {"v": v})))
        ] == good


@pytest.mark.parametrize("name", ["named keys", "patterned keys", "overlap"])
def test_it_may_be_a_tools_parameters_too(model, name):
    schema, good, bad = VALUES[name]
    grammar = build_grammar(tools=[Tool("f", schema, strict=True)], named_tool="f")
    assert [value for value in good + bad if model.may_write(grammar, spell(GLM, ("f", value)))] == good


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Add(pydantic.BaseModel, extra="forbid"):
    kind: Literal["add"] = "add"
    flag: bool


class Drop(pydantic.BaseModel, extra="forbid"):
    kind: Literal["drop"] = "drop"


class Order(pydantic.BaseModel, extra="forbid"):
    step: Annotated[Add | Drop, pydantic.Field(discriminator="kind")]
    flags: dict[Level, bool]
    levels: set[Level]


def test_pydantic_accepts_what_its_schema_lets_through(model):
    schema = Order.model_json_schema()
    grammar = build_grammar(response_format=schema_format(schema))
    for seed in range(8):
        content = model.ramble(grammar, with_tools(tool_format=None), seed).content
        Order.model_validate_json(content)
        jsonschema.validate(json.loads(content)["levels"], {"uniqueItems": True})
    order = Order(step=Add(flag=True), flags={Level.HIGH: True}, levels={Level.LOW})
    assert model.may_write(grammar, order.model_dump_json())


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (text("^(?=a"), "unclosed group"),
        (text("(a"), "unclosed group"),
        (
            record({"enum": [str(n) for n in range(1999)]})
            | {"additionalProperties": {"const": "x" * 10**5}},
            "large",
        ),
    ],
    ids=["a look-ahead", "a group", "a large part, repeated"],
)
def test_what_is_malformed_or_huge_is_still_refused(schema, cause):
    with pytest.raises(ConstraintError, match=cause):
        build_grammar(response_format=schema_format(schema))


@pytest.mark.parametrize("impossible", [text("^abc$", maxLength=2), text("^a", enum=["b"])])
def test_an_argument_that_no_string_fits_is_never_begun(model, impossible):
    tool = Tool("f", {"properties": {"v": impossible}}, strict=True)
    grammar = build_grammar(tools=[tool], named_tool="f")
    assert {model.ramble(grammar, with_tools(), seed).calls == [("f", {})] for seed in range(8)} == {True}
    with pytest.raises(ConstraintError):
        build_grammar(tools=[Tool("f", closed({"v": impossible}), strict=True)], named_tool="f")


def test_a_schema_on_which_llguidance_panics_is_refused():
    """It cuts a malformed part short for its message, here inside a character."""
    with pytest.raises(ConstraintError, match="cannot be enforced"):
        build_grammar(response_format=schema_format({"required": {"a" + "é" * 100: 0}}))


@pytest.mark.parametrize(
    "asked",
    [
        {"json": INTEGER | {"multipleOf": 2**31}},
        {"json": {"multipleOf": 214748.3648}},
        {"json": {"multipleOf": 2**20, "allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"multipleOf": 25}}}},
        {"grammar": r'start: %json {"multipl\u0065Of": 16777216}'},
    ],
)
def test_a_divisor_that_would_fill_the_workers_memory_is_refused(asked):
    with pytest.raises(ConstraintError, match="multipleOf is over 1048576"):
        build_grammar(structured_outputs=asked)


def test_the_divisors_of_different_values_do_not_multiply():
    assert build_grammar(
        structured_outputs={"json": closed({f"{n}": {"multipleOf": n} for n in range(1, 30)})}
    )


@pytest.mark.parametrize(
    "asked",
    [
        {"json": INTEGER | {"enum": [-(2**63) - 1, 3]}},
        {"json": {"const": {"a": [-(2**63)]}}},
        {"json": INTEGER | {"maximum": -1e30}},
        {"grammar": 'start: %json {"type": "integer", "const": -9223372036854775808}'},
    ],
)
def test_a_number_that_would_overflow_the_stack_is_refused(asked):
    with pytest.raises(ConstraintError, match="a number below"):
        build_grammar(structured_outputs=asked)
