"""The grammar of one tool call, from the parts that its format states."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fourstroke.common.formats.base import ArgumentTags, ToolFormat
from fourstroke.common.markup import TOOL_NAME
from fourstroke.common.schema_types import Schema, own_types
from fourstroke.gateway.inputs.constraints.errors import Unenforceable, blame
from fourstroke.gateway.inputs.constraints.lark import Grammar, markup
from fourstroke.gateway.inputs.constraints.schemas import json_rule
from fourstroke.gateway.inputs.constraints.tag_arguments import TagArguments


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    strict: bool = False


def write_call(grammar: Grammar, tool: Tool, tool_format: ToolFormat, forced: bool) -> str:
    """What follows the format's opener.

    A strict tool's schema is enforced or refused. Any other is enforced only if the call is `forced`, and
    then as far as it can be.
    """
    with blame("tools", f"The tool {tool.name!r}"):
        if not TOOL_NAME.fullmatch(tool.name):
            raise Unenforceable("a tool's name may hold only letters, digits, '_', '-' and '.'")
        parameters = {"properties": {}} if tool.parameters is None else tool.parameters
        tags = tool_format.argument_tags
        if tool.strict:
            _check(parameters, tags, lenient=False)
        bound = tool.strict or (forced and _is_enforceable(parameters, tags))
        enforced, head = (
            parameters if bound else None,
            tool_format.before_name + tool.name + tool_format.after_name,
        )
        if not tool_format.opener:
            return _bare_call(grammar, head, enforced, not tool.strict)
        arguments = _arguments(grammar, enforced, tags, not tool.strict)
        return grammar.rule(f"{markup(head)} {arguments} {markup(tool_format.after_arguments)}")


def _bare_call(grammar: Grammar, head: str, parameters: Schema | None, lenient: bool) -> str:
    """An answer in JSON may begin like such a call, and the lexer follows both only if both are schemas."""
    members = {
        key: _object_schema(parameters) if value is None else {"const": value}
        for key, value in json.loads(head + "null}").items()
    }
    call = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
    return json_rule(grammar, call, parameters, lenient)


def _is_enforceable(parameters: Schema, tags: ArgumentTags | None) -> bool:
    with contextlib.suppress(Unenforceable, RecursionError):
        _check(parameters, tags, lenient=True)
        return True
    return False


def _check(parameters: Schema, tags: ArgumentTags | None, lenient: bool) -> None:
    """Compile the arguments on their own, so that a failure names its tool. JSON goes first in any case."""
    if "object" not in own_types(parameters):
        raise Unenforceable("its parameters must be of type object")
    for each in dict.fromkeys((None, tags)):
        trial = Grammar()
        trial.finish(_arguments(trial, parameters, each, lenient))


def _arguments(grammar: Grammar, parameters: Schema | None, tags: ArgumentTags | None, lenient: bool) -> str:
    if tags:
        return TagArguments(grammar, tags, parameters or {}, lenient).write()
    return json_rule(grammar, _object_schema(parameters), parameters, lenient)


def _object_schema(parameters: Schema | None) -> Schema:
    schema = {**(parameters or {}), "type": "object"}
    # As in tags, the model invents no arguments unless the schema asks for it.
    if _declares_every_key(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _declares_every_key(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    )
