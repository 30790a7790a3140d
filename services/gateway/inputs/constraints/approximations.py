"""Restates what schema generators write, and llguidance refuses, in the nearest terms that it enforces."""

import json
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

from fourstroke.common.schema_types import Schema, follow_ref
from fourstroke.gateway.inputs.constraints.budget import PART_STEPS, spend, spend_on_patterns
from fourstroke.gateway.inputs.constraints.numbers import LARGEST_BOUND
from fourstroke.gateway.inputs.constraints.patterns import enforceable_patterns
from fourstroke.gateway.inputs.constraints.string_formats import FORMATS

_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_NUDGED = 10**6  # a double keeps nine decimals of it
_MOST_PERMUTED = 4  # values, which make 65 lists
_LONGEST_PERMUTED = 100  # characters
_MOST_OPTIONS = 256
_MOST_REFERENCES = 8

Draft = dict[str, Any]


def approximate(schema: Schema, root: Any) -> Schema:
    """Only this level of a part of `root`. What is malformed stays, for llguidance to name."""
    spend(PART_STEPS + len(schema))
    if not isinstance(schema.get("allOf", []), list):
        return schema
    draft = dict(schema)
    _restate_names(draft, root)
    _restate_patterns(draft)
    _restate_one_of(draft)
    _restate_uniqueness(draft, root)
    _restate_bounds(draft)
    _restate_narrow_range(draft)
    if draft.get("not") in ({}, True):  # zod's never and undefined
        del draft["not"]
        _demand(draft, False)
    return draft


def _demand(draft: Draft, *schemas: Any) -> None:
    if schemas:
        draft["allOf"] = [*draft.get("allOf", ()), *schemas]


def _restate_patterns(draft: Draft) -> None:
    if isinstance(draft.get("pattern"), str):
        if patterns := _enforceable(draft.pop("pattern")):
            draft["pattern"] = patterns[0]
        _demand(draft, *({"pattern": each} for each in patterns[1:]))
    if isinstance(named := draft.get("patternProperties"), Mapping):
        draft["patternProperties"] = {(_enforceable(key) or [""])[0]: named[key] for key in named}


def _enforceable(pattern: str) -> Sequence[str]:
    spend(10 * PART_STEPS + len(pattern))
    spend_on_patterns(pattern)
    return enforceable_patterns(pattern)


def _restate_one_of(draft: Draft) -> None:
    """A grammar cannot see that a value fits only one option, but it can demand the tag that says which."""
    if not isinstance(draft.get("oneOf"), list):
        return
    options, discriminator = draft.pop("oneOf"), draft.get("discriminator")
    if isinstance(discriminator, Mapping) and isinstance(tag := discriminator.get("propertyName"), str):
        options = [{"allOf": [option, {"required": [tag]}]} for option in options]
    if "anyOf" in draft:
        _demand(draft, {"anyOf": options})
    else:
        draft["anyOf"] = options


def _restate_uniqueness(draft: Draft, root: Any) -> None:
    """The lists without repeats can be named only for a few values."""
    if not isinstance(unique := draft.get("uniqueItems"), bool):
        return
    del draft["uniqueItems"]
    if not unique or "prefixItems" in draft or not (values := _enumerated(draft.get("items"), root)):
        return
    if len(values) <= _MOST_PERMUTED and all(map(_is_short, values)) and draft.get("type") == "array":
        lists = [list(each) for count in range(len(values) + 1) for each in permutations(values, count)]
        _demand(draft, {"enum": lists})
    else:
        _demand(draft, {"maxItems": len(values)})


def _is_short(value: Any) -> bool:
    return (
        len(value) <= _LONGEST_PERMUTED if isinstance(value, str) else not isinstance(value, list | Mapping)
    )


def _restate_bounds(draft: Draft) -> None:
    """Generators write the limits of a machine's types, which are too wide for llguidance."""
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := draft.get(keyword), int | float) and bound * sign > LARGEST_BOUND:
            del draft[keyword]
            if draft.get("type") == "integer":
                draft[keyword] = sign * LARGEST_BOUND


def _restate_narrow_range(draft: Draft) -> None:
    """llguidance lets a whole exclusive bound through, if the other bound is less than 1 away."""
    bounds = {key: bound for key in _BOUNDS if isinstance(bound := draft.get(key), int | float)}
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        bound, sign = bounds.get(exclusive), _BOUNDS[exclusive]
        if bound is None or bound % 1 or abs(bound) > _LARGEST_NUDGED:
            continue
        if any(bound - 1 < other < bound + 1 for key, other in bounds.items() if _BOUNDS[key] != sign):
            _demand(draft, {inclusive: round(bound - sign * 1e-9, 9)})


def _restate_names(draft: Draft, root: Any) -> None:
    if not isinstance(draft.get("propertyNames"), Mapping | bool):
        return
    names, declared = _referent(draft.pop("propertyNames"), root), draft.get("properties", {})
    others = draft.get("additionalProperties", True)
    if "patternProperties" in draft or not isinstance(declared, Mapping):
        return
    if (values := _enumerated(names, root)) is not None:
        # pydantic names the keys of an IntEnum by their numbers.
        keys = [value if isinstance(value, str) else json.dumps(value) for value in values]
        if others is False:
            keys = list(filter(set(keys).__contains__, declared))
        draft.update(properties={key: declared.get(key, others) for key in keys}, additionalProperties=False)
        for keyword in ("minProperties", "maxProperties"):  # llguidance cannot count optional properties
            draft.pop(keyword, None)
    elif (
        others is not False
        and not declared
        and isinstance(names, Mapping)
        and (pattern := _name_pattern(names))
    ):
        draft.update(patternProperties={pattern: others}, additionalProperties=False)


def _name_pattern(names: Schema) -> str:
    """llguidance takes one pattern for a key, so this is the most telling of its rules."""
    if isinstance(pattern := names.get("pattern"), str):
        return pattern
    if pattern := FORMATS.get(str(names.get("format"))):
        return f"^(?:{pattern})$"
    if "minLength" in names or "maxLength" in names:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return ""


def _enumerated(schema: Any, root: Any, nested: bool = False) -> list[Any] | None:
    """All the values that a schema can allow, if it lists them."""
    if not isinstance(schema := _referent(schema, root), Mapping):
        return [] if schema is False else None
    if "const" in schema:
        spend(len(str(schema["const"])))
        return [schema["const"]]
    if isinstance(values := schema.get("enum"), list):
        spend(len(str(values)))
        return values
    if nested or not isinstance(options := schema.get("anyOf"), list) or len(options) > _MOST_OPTIONS:
        return None
    spend(len(options))
    # Each target is listed once, however often it is referred to.
    targets = {id(target): target for target in (_referent(option, root) for option in options)}
    listed = [_enumerated(target, root, nested=True) for target in targets.values()]
    return None if None in listed else [value for values in listed for value in values or ()]


def _referent(schema: Any, root: Any) -> Any:
    for _ in range(_MOST_REFERENCES):
        if isinstance(schema, Mapping) and "$ref" in schema:
            spend(len(str(schema["$ref"])))
            schema = follow_ref(root, schema["$ref"])
    return schema
