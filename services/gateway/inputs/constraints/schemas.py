"""Prepares a JSON Schema, or a part of one, for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from fourstroke.common.schema_types import follow_ref
from fourstroke.gateway.inputs.constraints.errors import Unenforceable
from fourstroke.gateway.inputs.constraints.lark import MAX_CHARACTERS, MAX_DEPTH, Grammar

# Between two JSON tokens: a space, or a new line and its indentation. More would let a model loop on blanks.
WHITESPACE = r" |\n {0,24}"
# Of one object. Any of them may come next, and a mask costs the square of their number: here up to 0.2 s.
MAX_OPTIONAL_PROPERTIES = 2000
UNREACHABLE_LENGTH = 1 << 31  # characters; llguidance counts in 32 bits

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = r"[0-9a-fA-F]{1,4}"
# The formats that are enforced. llguidance knows them inside JSON; these patterns serve bare strings.
FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN})",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", f"{_GROUP}(:{_GROUP}){{6}}::", f"::({_GROUP}(:{_GROUP}){{0,6}})?"]
        + [f"({_GROUP}:){{{n}}}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
    ),
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties"}
_UNUSED = {"$defs", "definitions", "$id", "$schema", "$anchor", "x-guidance"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}


def json_rule(grammar: Grammar, schema: Any, root: Any, lenient: bool = False) -> str:
    """JSON that follows `schema`, a part of `root`. If `lenient`, unsupported keywords are ignored."""
    if not isinstance(schema, Mapping | bool):
        raise Unenforceable("a schema must be an object")
    bundler = _Bundler(root)
    bundled = bundler.bundle(schema if isinstance(schema, Mapping) else {"allOf": [schema]})
    bundled["x-guidance"] = {"whitespace_pattern": WHITESPACE, "lenient": lenient}
    for pattern in bundler.patterns:
        grammar.count_optional_parts(pattern)
    return grammar.rule(f"%json {json.dumps(bundled)}")


def resolve(root: Any, ref: object) -> Any:
    target = follow_ref(root, ref)
    if not isinstance(target, Mapping | bool):
        raise Unenforceable(f"the $ref {ref!r} is not a pointer to a part of this schema")
    return target


class _Bundler:
    """Copies a schema together with just the parts of the root that it refers to."""

    def __init__(self, root: Any) -> None:
        self.patterns: set[str] = set()
        self._root = root
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}  # of the targets, by identity
        self._deepest_ref = 0  # in the target being copied
        self._copied = 0

    def bundle(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        bundled: dict[str, Any] = self._copy(schema, 1)
        bundled["$defs"] = {}
        depth = 0  # a bound on any chain of references, which passes through each target once
        for number, target in enumerate(self._targets):  # grows meanwhile
            depth, self._deepest_ref = depth + self._deepest_ref, 0
            if depth > MAX_DEPTH:
                raise Unenforceable("too many of its definitions refer to one another")
            bundled["$defs"][str(number)] = self._copy(target, 1)
        return bundled

    def _copy(self, schema: Any, level: int) -> Any:
        self._copied += 1
        if self._copied > MAX_CHARACTERS // 10:
            raise Unenforceable("it is too large")
        if isinstance(schema, list):
            return [self._copy(each, level) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        if _count_optional_properties(schema) > MAX_OPTIONAL_PROPERTIES:
            raise Unenforceable(f"an object has more than {MAX_OPTIONAL_PROPERTIES} optional properties")
        self.patterns.update(_patterns_of(schema))
        copy = {}
        for keyword, value in schema.items():
            if keyword in _HOLD_SCHEMAS:
                copy[keyword] = self._copy(value, level + 1)
            elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
                copy[keyword] = {name: self._copy(each, level + 1) for name, each in value.items()}
            elif keyword == "$ref":
                copy[keyword] = self._refer(resolve(self._root, value), level)
            elif not _says_nothing(keyword, value):
                copy[keyword] = value
        return copy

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
    """Also covers what schema generators commonly write and llguidance would refuse."""
    return (
        keyword in _UNUSED
        or keyword in ANNOTATIONS
        or (keyword == "format" and isinstance(value, str) and value not in FORMATS)
        or (keyword == "propertyNames" and value == {"type": "string"})
        or (keyword == "uniqueItems" and value is False)
        or (keyword == "maxLength" and isinstance(value, int | float) and value >= UNREACHABLE_LENGTH)
    )
