"""The grammar of a call's arguments, where each stands between tags.

Strings are written bare, so llguidance's JSON compiler cannot describe them. And where no tag says which
values are strings, detok types them by the schema, so a string must never look like another allowed type.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fourstroke.common.formats.base import ArgumentTags
from fourstroke.common.schema_types import ANY_TYPE, ArgumentTypes, Schema, Types, own_types
from fourstroke.gateway.inputs.constraints.approximations import approximate
from fourstroke.gateway.inputs.constraints.budget import spend
from fourstroke.gateway.inputs.constraints.errors import Unenforceable
from fourstroke.gateway.inputs.constraints.lark import (
    ANY_BYTES,
    ANY_TEXT,
    Grammar,
    either,
    literal,
    markup,
    regex,
    text_without,
)
from fourstroke.gateway.inputs.constraints.patterns import alternatives_of
from fourstroke.gateway.inputs.constraints.schemas import (
    ANNOTATIONS,
    UNREACHABLE_LENGTH,
    json_rule,
    resolve,
)
from fourstroke.gateway.inputs.constraints.string_formats import FORMATS

Branch = list[Schema]  # a value must satisfy all of these, leaving aside their $ref, allOf and anyOf

_MAX_BRANCHES = 256
_MAX_VISITS = 50_000
_MAX_MIN_LENGTH = 20_000  # llguidance spells out a shortest string, to see that one without the tag exists
_COMBINERS = {"$ref", "allOf", "anyOf"}
_UNWRITABLE = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
_NUMBER_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"}
_STRING_LIMITS = ("enum", "const", "pattern", "format", "minLength", "maxLength")
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")
_FREE_KEY = r"/[\w.$@:-]+( [\w.$@:-]+)*/"
_INTEGER = r"-?(0|[1-9]\d*)"
_NUMERALS = {"integer": _INTEGER, "number": _INTEGER + r"(\.\d+)?([eE][+-]?\d+)?"}
_SPELLINGS = {"null": "null", "boolean": "true|false", **_NUMERALS}
_BEGINNINGS = {"object": r"\{", "array": r"\[", "integer": r"[-0-9]", "number": r"[-0-9]"}


class TagArguments:
    """For parameters that llguidance has accepted as a schema, which vouches for the keywords' types."""

    def __init__(self, grammar: Grammar, tags: ArgumentTags, parameters: Schema, lenient: bool) -> None:
        self._grammar = grammar
        self._tags = tags
        self._root = parameters
        self._lenient = lenient
        self._types = ArgumentTypes(parameters)
        self._visits = 0

    def write(self) -> str:
        branches = [branch for branch in self._branches(self._root) if _allows(branch, "object")]
        return either(self._grammar.rule(self._members(branch) or '""') for branch in branches)

    def _members(self, branch: Branch) -> str:
        if len(branch) == 1 and _is_keyed_by_pattern(branch[0]):
            [(pattern, schema)] = branch[0]["patternProperties"].items()
            member = self._member(f"({_FREE_KEY} & {_containing(pattern)})", [schema], self._types_of("\n"))
            return member and f"{member}*"
        for keyword in _UNWRITABLE:
            if _values(branch, keyword) and not self._lenient:
                raise Unenforceable(f"{keyword} is not supported at the top level of a tool's parameters")
        required = [key for keys in _values(branch, "required") for key in keys]
        declared = [key for properties in _values(branch, "properties") for key in properties]
        keys, needed = dict.fromkeys(declared + required), set(required)
        spend((len(required) + len(declared) + 1) * len(branch))
        members = []
        for key in keys:
            schemas = [each.get("properties", {}).get(key, _others(each)) for each in branch]
            is_writable = key == key.strip() and not any(end in key for end in self._tags.not_in_keys)
            if is_writable and (member := self._member(literal(key), schemas, self._types_of(key))):
                members.append(member if key in needed else f"{member}?")
            elif key in needed:
                raise Unenforceable(f"the required argument {key!r} cannot be written")
        # Undeclared arguments appear only where the schema asks for them, or declares nothing at all.
        if _values(branch, "additionalProperties") or not _values(branch, "properties"):
            unknown = "\n".join(keys) + "\n"  # longer than any declared key
            free_key = f"({_FREE_KEY} & ~{either(map(literal, keys))})" if keys else _FREE_KEY
            if member := self._member(free_key, [_others(each) for each in branch], self._types_of(unknown)):
                members.append(f"{member}*")
        return " ".join(members)

    def _types_of(self, key: str) -> Types:
        types = self._types.of(key)
        spend(2 * self._types.parts_read)
        return types

    def _member(self, key: str, schemas: list[Any], types: Types) -> str:
        """One argument, given the `types` that detok will try; "" if it can have no value."""
        tags = self._tags
        if not (branches := self._branches({"allOf": schemas})):
            return ""
        spend(sum(_weigh(each) for branch in branches for each in branch))
        if tags.before_string == tags.before_json:
            values = {tags.before_string: self._unmarked_value(schemas, branches, types)}
        else:
            texts = self._texts(branches)
            others = [name for name in sorted(types - {"string"}) if any(_allows(b, name) for b in branches)]
            values = {
                tags.before_string: self._bare(either(texts)) if texts else "",
                tags.before_json: self._json([*schemas, {"type": others}]) if others else "",
            }
        options = [
            f"{self._grammar.terminal(f'{literal(tags.before_key)} {key} {literal(before)}')} {value}"
            for before, value in values.items()
            if value
        ]
        return f"({either(options)} {markup(tags.between)})" if options else ""

    def _unmarked_value(self, schemas: list[Any], branches: list[Branch], types: Types) -> str:
        if any(all(each.keys() <= ANNOTATIONS | _COMBINERS for each in branch) for branch in branches):
            return self._bare(text_without(self._tags.after_value))
        if "string" not in types or types == ANY_TYPE:
            return self._json(schemas)
        texts = self._texts(branches)
        strings, plain, structured = either(texts), [], []
        for other in sorted(types - {"string"}):
            fitting = [branch for branch in branches if _allows(branch, other)]
            if fitting and (
                other in ("object", "array") or (other in _NUMERALS and all(map(_is_limited, fitting)))
            ):
                structured.append(other)
            elif fitting:
                plain.append(_scalars(fitting, other))
            # The lexer would commit to a string that only began like structured JSON, and lose that path.
            begins = other in structured or other not in _SPELLINGS
            lookalike = _BEGINNINGS[other] if begins else rf"({_SPELLINGS[other]})\s*"
            strings += " & ~(" + regex(rf"\s*{lookalike}") + f" {ANY_BYTES * begins})"
        bare = [f"({strings})"] * bool(texts) + plain
        options = [self._bare(either(bare))] if bare else []
        options += [self._json([*schemas, {"type": structured}])] if structured else []
        return either(options) if options else ""

    def _texts(self, branches: list[Branch]) -> list[str]:
        closer = self._tags.after_value
        possible = [each for each in branches if _allows(each, "string") and _has_a_string(each)]
        return [text for each in possible if (text := _strings(each, closer))]

    def _bare(self, text: str) -> str:
        return self._grammar.terminal(f"{text} {literal(self._tags.after_value)}")

    def _json(self, schemas: list[Any]) -> str:
        value = json_rule(self._grammar, {"allOf": schemas}, self._root, self._lenient)
        return f"{value} {literal(self._tags.after_value)}"

    def _branches(self, schema: Any) -> list[Branch]:
        """The ways to satisfy a schema."""
        if not isinstance(schema, Mapping):
            spend(1)
            return [[]] if schema else []
        schema = approximate(schema, self._root)
        branches: list[Branch] = [[schema]]
        for alternatives in self._parts(schema):
            options = [branch for each in alternatives for branch in self._branches(each)]
            self._visits += 1
            if len(branches) * len(options) > _MAX_BRANCHES or self._visits > _MAX_VISITS:
                raise Unenforceable("it combines too many alternatives")
            spend(sum(map(len, branches)) * len(options) // 50 + sum(map(len, options)) * len(branches) // 50)
            branches = [branch + option for branch in branches for option in options]
        return branches

    def _parts(self, schema: Schema) -> Iterator[Sequence[Any]]:
        if "$ref" in schema:
            yield [resolve(self._root, schema["$ref"])]
        yield from ([each] for each in schema.get("allOf", ()))
        if "anyOf" in schema:
            yield schema["anyOf"]


def _weigh(schema: Schema) -> int:
    """The steps that it takes to write this level of a value's schema."""
    return 5 + sum(len(str(schema[keyword])) for keyword in schema.keys() & _STRING_LIMITS) // 2


def _has_a_string(branch: Branch) -> bool:
    """llguidance sees that rules contradict each other only in JSON. In a terminal they are a dead end."""
    rules = [{keyword: each[keyword] for keyword in _STRING_LIMITS if keyword in each} for each in branch]
    keywords = [keyword for each in rules for keyword in each]
    if len(keywords) < 2 or {*keywords} <= {"minLength", "maxLength"}:
        return True
    trial = Grammar()
    try:
        trial.finish(json_rule(trial, {"type": "string", "allOf": rules}, None))
    except Unenforceable as error:
        return "Unsatisfiable" not in str(error)
    return True


def _is_keyed_by_pattern(schema: Schema) -> bool:
    """As a record whose keys have a rule."""
    limits = schema.keys() & {"properties", "required", *_UNWRITABLE}
    return limits == {"patternProperties"} and len(schema["patternProperties"]) == 1


def _others(schema: Schema) -> Any:
    return schema.get("additionalProperties", True)


def _values(branch: Branch, keyword: str) -> list[Any]:
    return [each[keyword] for each in branch if keyword in each]


def _enums(branch: Branch) -> list[list[Any]]:
    return _values(branch, "enum") + [[value] for value in _values(branch, "const")]


def _is_limited(branch: Branch) -> bool:
    return any(each.keys() & _NUMBER_LIMITS for each in branch)


def _allows(branch: Branch, type_name: str) -> bool:
    return all(type_name in own_types(each) for each in branch)


def _scalars(branches: list[Branch], type_name: str) -> str:
    if type_name != "boolean":
        return regex(_SPELLINGS[type_name])
    return either(
        literal(str(flag).lower())
        for flag in (True, False)
        if any(all(any(each is flag for each in enum) for enum in _enums(branch)) for branch in branches)
    )


def _strings(branch: Branch, closer: str) -> str:
    """The bare strings that a branch allows; "" if its enums have none in common."""
    terms = []
    if enums := [[each for each in enum if isinstance(each, str)] for enum in _enums(branch)]:
        common = set(enums[0]).intersection(*enums)
        if not (choices := sorted(each for each in common if closer not in each)):
            return ""
        terms = [either(map(literal, choices))]
    shortest = max(_values(branch, "minLength"), default=0)
    longest = [each for each in _values(branch, "maxLength") if each < UNREACHABLE_LENGTH]
    if shortest > _MAX_MIN_LENGTH:
        raise Unenforceable(f"a string argument's minLength is over {_MAX_MIN_LENGTH}")
    if shortest or longest:
        if longest and min(longest) < shortest:
            return ""
        terms.append(regex(f"(?s:.{{{int(shortest)},{int(min(longest)) if longest else ''}}})"))
    terms += [regex(FORMATS[name]) for name in _values(branch, "format") if name in FORMATS]
    terms = terms or [ANY_TEXT]
    terms += map(_containing, _values(branch, "pattern"))
    return text_without(closer, text=" & ".join(terms))


def _containing(pattern: str) -> str:
    """Each alternative of a schema's pattern may match anywhere in a string, unless it is anchored."""
    # A flag holds for the later alternatives too.
    is_divisible = {"^", "$"}.intersection(_syntax_of(pattern)) and not _FLAGS.search(pattern)
    return either(
        f"{ANY_BYTES * ('^' not in _syntax_of(each))} {regex(each)} {ANY_BYTES * ('$' not in _syntax_of(each))}"
        for each in (alternatives_of(pattern) if is_divisible else [pattern])
    )


def _syntax_of(pattern: str) -> str:
    """Without escapes and classes."""
    return re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]?", "", pattern)
