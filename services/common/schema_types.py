"""A JSON Schema allows certain types for each argument, on which parser and grammars must agree."""

from collections.abc import Callable, Mapping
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


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def follow_ref(root: Any, ref: object) -> Any:
    """What a `$ref` within `root` points at; None if it points elsewhere or at nothing."""
    if not isinstance(ref, str) or (ref != "#" and not ref.startswith("#/")):
        return None
    target = root
    for step in unquote(ref).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, Mapping):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


class ArgumentTypes:
    """The types that a tool's parameters allow for each argument. A malformed schema rules nothing out."""

    def __init__(self, parameters: Any) -> None:
        self._root = parameters
        self._seen: dict[int, Types] = {}

    def of(self, key: str) -> Types:
        # A branch of the parameters that does not mention the key says nothing about its type.
        try:
            found = self._fold(self._root, lambda schema: self._of_member(schema, key), {}, skip_silent=True)
        except RecursionError:  # a chain of references is not bounded by the nesting of the request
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
        found = [self._fold(each, own_types, self._seen) for each in candidates if each]
        return frozenset().union(*found) or ANY_TYPE

    def _fold(
        self, schema: Any, own: Callable[[Schema], Types], seen: dict[int, Types], skip_silent: bool = False
    ) -> Types:
        """Combine `own` over a schema and those it is made of. `seen` ends cycles and repeated work."""
        if not isinstance(schema, Mapping):
            return frozenset() if schema is False else ANY_TYPE
        if id(schema) in seen:
            return seen[id(schema)]
        seen[id(schema)] = ANY_TYPE
        types = own(schema)
        for part in (follow_ref(self._root, schema.get("$ref")), *_listed(schema, "allOf")):
            types &= self._fold(part, own, seen, skip_silent)
        for keyword in ("anyOf", "oneOf"):
            branches = [self._fold(branch, own, seen, skip_silent) for branch in _listed(schema, keyword)]
            if branches := [branch for branch in branches if not (skip_silent and branch == ANY_TYPE)]:
                types &= frozenset().union(*branches)
        seen[id(schema)] = types
        return types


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
