"""Whatever the grammar of a schema lets a model write is, once parsed, valid by that schema."""

import json
import re
from decimal import Decimal
from functools import cache

import numpy as np
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar
from tests.common.formats.spellings import BY_PARSER
from tests.detok.helpers import gather, stream, with_tools
from tests.fuzz.values import damage_value

KEYS = ["a", "b", "ab", "c d", "é", "type", "$ref", "1"]
CONSTANTS = [None, True, False, 0, 1, -3, 2.5, "", "a", "1", "null", "true", " a", "[1]", '"a"', [], [1], {}]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
_CHARACTERS = ["a", "b", ".", r"\d", r"\w", "[ab]", "[^a]", "[a-c1]", "-", r"\.", "/", "é", '"', " "]
_LURES = [*'"]},{[ 15-.:ab\n', "null", "true", '":', '"a"', '"b"', "é", "\\n", "ab", "c d"]


def any_pattern(draw):
    """Only the look-around that is documented as enforced."""

    def row():
        repeats = ["", "", "", "*", "+", "?", "{2}", "{1,3}"]
        return "".join(draw.choice(_CHARACTERS) + draw.choice(repeats) for _ in range(draw.randint(1, 3)))

    def anchored():
        body = draw.choice([row(), row(), f"({row()}|{row()})"])
        return draw.choice(["", "^"]) + body + draw.choice(["", "$"])

    one, two = draw.choices(_CHARACTERS, k=2)
    ahead = [f"(?=.*{one})", f"(?!{one}{two})", f"(?!{one}{two}$)", f"(?!{one}*$)", f"(?!.*{one})", ""]
    behind = ["", "", f"(?<!{two})", f"(?<={two})"]
    looking = f"^{draw.choice(ahead)}{row()}{draw.choice(behind)}$"
    return draw.choice([anchored(), anchored(), f"{anchored()}|{anchored()}", looking])


def any_schema(draw, kind=None):
    schema = _any_part(draw, 2, kind)
    return schema | {
        "$defs": {"x": _any_part(draw, 1, refers=False), "y": _any_part(draw, 1, "object", False)}
    }


def _any_part(draw, depth, kind=None, refers=True):
    def inner(kind=None):
        if kind is None and (depth == 0 or draw.random() < 0.1):
            return draw.choice([True, {}, False, *({"type": each} for each in TYPES * 2)])
        return _any_part(draw, depth - 1, kind, refers)

    def some(options):
        return draw.sample(options, draw.randint(1, 3))

    kinds = [kind] if kind else draw.sample(TYPES + ["string"] * 2, draw.choice([1, 1, 1, 2]))
    kinds = list(dict.fromkeys(kinds))
    keywords = {"type": (0.85, lambda: kinds[0] if len(kinds) == 1 else kinds)}
    if "string" in kinds:
        keywords |= {
            "pattern": (0.35, lambda: any_pattern(draw)),
            "minLength": (0.2, lambda: draw.randrange(4)),
            "maxLength": (0.3, lambda: draw.randrange(7)),
            "format": (0.05, lambda: draw.choice(["ipv4", "uuid", "date", "other"])),
        }
    if {"integer", "number"} & {*kinds}:
        for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            keywords[name] = (0.2, lambda: draw.choice([-10, -1, 0, 0.5, 1, 5, 100]))
        keywords["multipleOf"] = (0.1, lambda: draw.choice([2, 5]))
    if "array" in kinds:
        keywords |= {
            "items": (0.8, lambda: draw.choice([inner(), {"enum": some(CONSTANTS[:12])}])),
            "prefixItems": (0.15, lambda: [inner()]),
            "minItems": (0.2, lambda: draw.randrange(3)),
            "maxItems": (0.4, lambda: draw.randrange(4)),
            "uniqueItems": (0.3, lambda: True),
        }
    if "object" in kinds:
        names = [{"enum": some(KEYS)}, {"pattern": "^[ab]+$"}, {"maxLength": 2}, False]
        keywords |= {
            "properties": (0.8, lambda: {key: inner() for key in some(KEYS)}),
            "required": (0.4, lambda: some(KEYS[:4])),
            "additionalProperties": (0.4, lambda: draw.choice([False, inner()])),
            "patternProperties": (0.07, lambda: {draw.choice(["^a", "b$", "^a|b$", r"^\d+$"]): inner()}),
            "propertyNames": (0.12, lambda: draw.choice(names)),
            draw.choice(["minProperties", "maxProperties"]): (0.05, lambda: draw.randrange(3)),
        }
    if not kind:
        keywords["enum"] = (0.1, lambda: some(CONSTANTS) + some(CONSTANTS))
        keywords["const"] = (0.03, lambda: draw.choice(CONSTANTS))
    for name in ("anyOf", "allOf", "oneOf") if depth else ():
        keywords[name] = (0.1, lambda: [inner(kind), inner(draw.choice([kind, kinds[0]]))])
    if refers:
        keywords["$ref"] = (0.07, lambda: f"#/$defs/{'y' if kind == 'object' else 'x'}")
    schema = {name: make() for name, (chance, make) in keywords.items() if draw.random() < chance}
    if "required" in schema and "properties" in schema and draw.random() < 0.8:
        schema["required"] = list(schema["properties"])[: draw.randint(1, 3)]
    if refers and "properties" in schema and draw.random() < 0.1:
        schema["properties"]["next"] = {"$ref": draw.choice(["#", "#/$defs/y"])}
    return schema


def _pattern(validator, pattern, value, schema):
    strict = pattern.replace("$", r"\Z")  # Python's own matches before a last new line too
    if isinstance(value, str) and not re.search(strict, value, re.ASCII):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _unique_items(validator, unique, value, schema):
    items = schema.get("items")
    values = items.get("enum") if isinstance(items, dict) else None
    is_short = values and len(values) <= 4 and not any(isinstance(each, list | dict) for each in values)
    if is_short and schema.get("type") == "array" and "prefixItems" not in schema:
        yield from Draft202012Validator.VALIDATORS["uniqueItems"](validator, unique, value, schema)


def _lists_names(schema):
    names = schema.get("propertyNames", {})
    return names is False or "enum" in names


def _property_names(validator, names, value, schema):
    if "patternProperties" not in schema and (_lists_names(schema) or "properties" not in schema):
        yield from Draft202012Validator.VALIDATORS["propertyNames"](validator, names, value, schema)


def _max_properties(validator, most, value, schema):
    if not _lists_names(schema):
        yield from Draft202012Validator.VALIDATORS["maxProperties"](validator, most, value, schema)


def _min_properties(validator, least, value, schema):
    """A key that is not declared may come twice."""
    if not _lists_names(schema):
        yield from Draft202012Validator.VALIDATORS["minProperties"](validator, min(least, 1), value, schema)


def _multiple_of(validator, factor, value, schema):
    if validator.is_type(value, "number") and int(value) % factor + (value != int(value)):
        yield ValidationError(f"{value} is no multiple of {factor}")


# JSON Schema, less what docs/tools.md lists as relaxed.
_Validator = validators.extend(
    Draft202012Validator,
    {
        "pattern": _pattern,
        "multipleOf": _multiple_of,
        "oneOf": Draft202012Validator.VALIDATORS["anyOf"],
        "uniqueItems": _unique_items,
        "propertyNames": _property_names,
        "minProperties": _min_properties,
        "maxProperties": _max_properties,
    },
)


class _Tokens:
    """Every byte, and the markup and the bits of JSON that bring a random walk to an end."""

    bos_token_id = None

    def __init__(self):
        parts = [
            part
            for each in BY_PARSER.values()
            for part in (each.after_arguments, each.closer, *(each.argument_tags or ())[:4])
        ]
        lures = [text.encode() for text in dict.fromkeys(_LURES + parts) if text]
        self.tokens = [*(bytes([byte]) for byte in range(256)), *lures, b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        self.weights = np.array([0.02] * 256 + [1 + 3 * (len(lure) > 4) for lure in lures] + [8])
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


_tokens = cache(_Tokens)


def load_grammar(grammar):
    matcher = LLMatcher(_tokens().tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def _walk(draw, matcher):
    """A random sentence; None if it runs long."""
    tokens, written = _tokens(), []
    for _ in range(250):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), (b"".join(written), matcher.get_error())
        weights = (mask[: len(tokens.weights)] * tokens.weights).cumsum()
        token = int(weights.searchsorted(draw.random() * weights[-1], side="right"))
        if token == tokens.eos_token_id:
            return b"".join(written).decode()
        written.append(tokens.tokens[token])
        matcher.consume_token(token)
    return None


def check_schema(draw, shown):
    tool_format = draw.choice([None, None, *BY_PARSER.values(), *[BY_PARSER["glm47"]] * 4])
    schema = any_schema(draw, tool_format and "object")
    # A damaged schema means nothing certain, but must still be refused by name or give a grammar.
    if is_damaged := draw.random() < 0.3:
        for _ in range(draw.randint(1, 3)):
            damage_value(draw, schema)
    shown += [tool_format and tool_format.parser_names[0], schema]
    before = json.dumps(schema)
    try:
        if tool_format:
            tool = Tool("f", schema, strict=not is_damaged or draw.random() < 0.5)
            grammar = build_grammar(tools=[tool], named_tool="f", tool_format=tool_format)
        else:
            grammar = build_grammar(structured_outputs={"json": schema})
    except ConstraintError:
        return "refused"
    assert json.dumps(schema) == before
    matcher = load_grammar(grammar)
    for text in filter(None, [] if is_damaged else (_walk(draw, matcher.deep_copy()) for _ in range(6))):
        shown[2:] = [text]
        if tool_format:
            message = gather(stream([text], with_tools({"f": schema}, tool_format)))
            [(name, value)] = message.calls
            assert (name, message.content.strip()) == ("f", "")
        else:
            value = json.loads(text)
        if not _loses_digits(text):
            errors = [error.message for error in _Validator(schema).iter_errors(value)]
            assert not errors, errors[0]
    return "damaged" if is_damaged else "walked" if shown[2:] else "endless"


def _loses_digits(text):
    """A number that no double holds would be judged by its rounded value."""
    numbers = re.findall(r"\d+(?:\.\d+)?[eE][-+]?\d{1,9}|\d+\.\d+", text)
    return any(Decimal(number) != Decimal(repr(float(number))) for number in numbers)
