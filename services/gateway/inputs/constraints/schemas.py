"""Prepares a JSON Schema, or a part of one, for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from fourstroke.common.schema_types import follow_ref
from fourstroke.gateway.inputs.constraints.approximations import approximate
from fourstroke.gateway.inputs.constraints.budget import spend
from fourstroke.gateway.inputs.constraints.errors import Unenforceable
from fourstroke.gateway.inputs.constraints.lark import MAX_CHARACTERS, MAX_DEPTH, Grammar
from fourstroke.gateway.inputs.constraints.numbers import NUMBER_KEYWORDS, check_divisors, check_negatives
from fourstroke.gateway.inputs.constraints.string_formats import FORMATS

# Between two JSON tokens: a space, or a new line and its indentation. More would let a model loop on blanks.
WHITESPACE = r" |\n {0,24}"
# Of one object. Any of them may come next, and a mask costs the square of their number: here up to 0.2 s.
MAX_OPTIONAL_PROPERTIES = 2000
UNREACHABLE_LENGTH = 1 << 31  # characters; llguidance counts in 32 bits

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties"}
_UNUSED = {"$defs", "definitions", "$id", "$schema", "$anchor", "x-guidance", "discriminator"}
COMBINERS = {"$ref", "allOf", "anyOf"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


def json_rule(grammar: Grammar, schema: Any, root: Any, lenient: bool = False) -> str:
    """JSON that follows `schema`, a part of `root`. If `lenient`, unsupported keywords are ignored."""
    if not isinstance(schema, Mapping | bool):
        raise Unenforceable("a schema must be an object")
    bundler = _Bundler(root)
    bundled = bundler.bundle(schema if isinstance(schema, Mapping) else {"allOf": [schema]})
    bundled["x-guidance"] = {"whitespace_pattern": WHITESPACE, "lenient": lenient}
    check_divisors(bundler.combined_divisors)
    for pattern in bundler.patterns:
        grammar.count_optional_parts(pattern)
    return grammar.rule(f"%json {json.dumps(bundled)}")


def resolve(root: Any, ref: object) -> Any:
    spend(len(str(ref)))
    target = follow_ref(root, ref)
    if not isinstance(target, Mapping | bool):
        raise Unenforceable(f"the $ref {ref!r} is not a pointer to a part of this schema")
    return target


class _Bundler:
    """Copies a schema together with just the parts of the root that it refers to."""

    def __init__(self, root: Any) -> None:
        self.patterns: set[str] = set()
        self.combined_divisors: list[Any] = []  # of the parts that may apply to one value with others
        self._root = root
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}  # of the targets, by identity
        self._deepest_ref = 0  # in the target being copied
        self._characters = 0  # about as many as the copy takes

    def bundle(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        bundled: dict[str, Any] = self._copy(schema, 1)
        bundled["$defs"] = {}
        depth = 0  # a bound on any chain of references, which passes through each target once
        for number, target in enumerate(self._targets):  # grows meanwhile
            depth, self._deepest_ref = depth + self._deepest_ref, 0
            if depth > MAX_DEPTH:
                raise Unenforceable("too many of its definitions refer to one another")
            bundled["$defs"][str(number)] = self._copy(target, 1, is_combined=True)
        return bundled

    def _copy(self, schema: Any, level: int, is_combined: bool = False) -> Any:
        self._count(10)
        if isinstance(schema, list):
            return [self._copy(each, level, is_combined) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        schema = approximate(schema, self._root)
        if _count_optional_properties(schema) > MAX_OPTIONAL_PROPERTIES:
            raise Unenforceable(f"an object has more than {MAX_OPTIONAL_PROPERTIES} optional properties")
        self.patterns.update(_patterns_of(schema))
        check_negatives([schema[keyword] for keyword in schema.keys() & NUMBER_KEYWORDS])
        if "multipleOf" in schema:
            check_divisors([schema["multipleOf"]])
            if is_combined or schema.keys() & COMBINERS:
                self.combined_divisors.append(schema["multipleOf"])
        copy = {}
        for keyword, value in schema.items():
            if keyword in _HOLD_SCHEMAS:
                copy[keyword] = self._copy(value, level + 1, keyword in COMBINERS)
            elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
                self._count(sum(map(len, value)))
                copy[keyword] = {name: self._copy(each, level + 1) for name, each in value.items()}
            elif keyword == "$ref":
                copy[keyword] = self._refer(resolve(self._root, value), level)
            elif not _says_nothing(keyword, value):
                self._count(len(str(value)))
                copy[keyword] = value
        return copy

    def _count(self, characters: int) -> None:
        """An approximation may repeat a part of the schema many times."""
        spend(characters // 10)
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise Unenforceable("it is too large")

    def _refer(self, target: Any, level: int) -> str:
        self._deepest_ref = max(self._deepest_ref, level)
        number = self._numbers.setdefault(id(target), len(self._targets))
        if number == len(self._targets):
            self._targets.append(target)
        return f"#/$defs/{number}"


def _count_optional_properties(schema: Mapping[str, Any]) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, Mapping):
        return 0
    return len(properties.keys() - map(str, required if isinstance(required, list) else ()))


def _patterns_of(schema: Mapping[str, Any]) -> list[str]:
    named = schema.get("patternProperties")
    found = [schema.get("pattern"), *(named if isinstance(named, Mapping) else ())]
    return [each for each in found if isinstance(each, str)]


def _says_nothing(keyword: str, value: Any) -> bool:
    return (
        keyword in _UNUSED
        or keyword in ANNOTATIONS
        or (keyword == "format" and isinstance(value, str) and value not in FORMATS)
        or (keyword == "maxLength" and isinstance(value, int | float) and value >= UNREACHABLE_LENGTH)
    )
