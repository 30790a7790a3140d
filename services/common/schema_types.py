"""A JSON Schema allows certain types for each argument, on which parser and grammars must agree."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

Types = frozenset[str]  # of JSON Schema's type names; "integer" is in wherever "number" is
Schema = Mapping[str, Any]

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ANY_TYPE: Types = frozenset(_TYPE_NAMES.values())
MOST_PARTS = 1024  # of a schema, that are read for one argument's types while all streams wait
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def follow_ref(root: Any, ref: object) -> Any:
    """What a `$ref` within `root` points at; None if it points elsewhere or at nothing."""
    if not isinstance(ref, str) or (ref != "#" and not ref.startswith("#/")):
        return None
    target = root
    for step in unquote(ref).split("/")[1:]:
        if isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


class _TooManyParts(Exception):
    pass


class ArgumentTypes:
    """The types that a tool's parameters allow for each argument. A malformed schema rules nothing out.

    No answer depends on what was asked before, since parser and grammars ask in different orders.
    """

    def __init__(self, parameters: Any) -> None:
        self.parts_read = 0  # for the last argument
        self._root = parameters
        self._own: dict[int, Types] = {}  # these two by the identity of a part
        self._referents: dict[int, Any] = {}

    def of(self, key: str) -> Types:
        self.parts_read = 0
        # A branch of the parameters that does not mention the key says nothing about its type.
        try:
            found = self._fold(self._root, lambda schema: self._of_member(schema, key), {}, skip_silent=True)
        except (_TooManyParts, RecursionError):  # a chain of references can be longer than a request nests
            return ANY_TYPE
        return found or ANY_TYPE

    def _of_member(self, schema: Schema, key: str) -> Types:
        properties, patterns = schema.get("properties"), schema.get("patternProperties")
        if isinstance(properties, Mapping) and key in properties:
            candidates = [properties[key]]
        else:
            # A client's patterns are not run here, where a slow one would hold up every stream.
            candidates = [*patterns.values()] if isinstance(patterns, Mapping) else []
            candidates.append(schema.get("additionalProperties"))
        found = [self._fold(each, self._own_types, {}) for each in filter(None, candidates)]
        return frozenset().union(*found) or ANY_TYPE

    def _own_types(self, schema: Schema) -> Types:
        if id(schema) not in self._own:
            self._own[id(schema)] = own_types(schema)
        return self._own[id(schema)]

    def _fold(
        self, schema: Any, own: Callable[[Schema], Types], seen: dict[int, Types], skip_silent: bool = False
    ) -> Types:
        """Combine `own` over a schema and those it is made of. `seen` ends cycles and repeated work."""
        self.parts_read += 1
        if self.parts_read > MOST_PARTS:
            raise _TooManyParts
        if not isinstance(schema, Mapping):
            return frozenset() if schema is False else ANY_TYPE
        if id(schema) in seen:
            return seen[id(schema)]
        seen[id(schema)] = ANY_TYPE
        types = own(schema)
        if "$ref" in schema:
            if id(schema) not in self._referents:
                self._referents[id(schema)] = follow_ref(self._root, schema["$ref"])
            types &= self._fold(self._referents[id(schema)], own, seen, skip_silent)
        for part in _listed(schema, "allOf"):
            types &= self._fold(part, own, seen, skip_silent)
        for keyword in ("anyOf", "oneOf"):
            branches = [self._fold(branch, own, seen, skip_silent) for branch in _listed(schema, keyword)]
            if branches := [branch for branch in branches if not (skip_silent and branch == ANY_TYPE)]:
                types &= frozenset().union(*branches)
        seen[id(schema)] = types
        return types


@lru_cache(8)  # each call of each choice needs them
def read_types(parameters: str | None) -> ArgumentTypes:
    """From a tool's parameters as JSON."""
    return ArgumentTypes(json.loads(parameters or "{}"))


def own_types(schema: Schema) -> Types:
    """The types that `type`, `enum` and `const` leave."""
    names = [schema["type"]] if isinstance(schema.get("type"), str) else _listed(schema, "type")
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    types = ANY_TYPE
    for allowed in ({name for name in ANY_TYPE if name in names}, {type_of(value) for value in values}):
        if allowed:
            types &= allowed | {"integer"} if "number" in allowed else allowed
    return types


def _listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
