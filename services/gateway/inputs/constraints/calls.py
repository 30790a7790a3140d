"""The grammar of one tool call, in either format."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fourstroke.common.markup import CALL_CLOSE, TOOL_NAME
from fourstroke.common.schema_types import Schema, own_types
from fourstroke.gateway.inputs.constraints.errors import Unenforceable, blame
from fourstroke.gateway.inputs.constraints.lark import Grammar, literal
from fourstroke.gateway.inputs.constraints.schemas import json_rule
from fourstroke.gateway.inputs.constraints.tag_arguments import TagArguments, any_arguments
from fourstroke.v1.detok_pb2 import CALL_FORMAT_JSON, CallFormat


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    strict: bool = False


def write_call(grammar: Grammar, tool: Tool, call_format: CallFormat.ValueType, forced: bool) -> str:
    """What follows <tool_call>.

    A strict tool's schema is enforced or refused. Any other is enforced only if the call is `forced`, and
    then as far as it can be.
    """
    with blame("tools", f"The tool {tool.name!r}"):
        if not TOOL_NAME.fullmatch(tool.name):
            raise Unenforceable("a tool's name may hold only letters, digits, '_', '-' and '.'")
        parameters = {"properties": {}} if tool.parameters is None else tool.parameters
        if tool.strict:
            _check(parameters, call_format, lenient=False)
        bound = tool.strict or (forced and _is_enforceable(parameters, call_format))
        arguments = _arguments(grammar, parameters if bound else None, call_format, not tool.strict)
        if call_format != CALL_FORMAT_JSON:
            return grammar.rule(f"{literal(tool.name)} {arguments} {literal(CALL_CLOSE)}")
        opening = literal(f'{{"name": "{tool.name}", "arguments": ')
        return grammar.rule(f'"\\n"? {opening} {arguments} "}}" "\\n"? {literal(CALL_CLOSE)}')


def _is_enforceable(parameters: Schema, call_format: CallFormat.ValueType) -> bool:
    with contextlib.suppress(Unenforceable, RecursionError):
        _check(parameters, call_format, lenient=True)
        return True
    return False


def _check(parameters: Schema, call_format: CallFormat.ValueType, lenient: bool) -> None:
    """Compile the arguments on their own, so that a failure names its tool. JSON goes first in any case."""
    if "object" not in own_types(parameters):
        raise Unenforceable("its parameters must be of type object")
    for each in dict.fromkeys((CALL_FORMAT_JSON, call_format)):
        trial = Grammar()
        trial.finish(_arguments(trial, parameters, each, lenient))


def _arguments(
    grammar: Grammar, parameters: Schema | None, call_format: CallFormat.ValueType, lenient: bool
) -> str:
    if call_format != CALL_FORMAT_JSON:
        return (
            any_arguments(grammar)
            if parameters is None
            else TagArguments(grammar, parameters, lenient).write()
        )
    schema = {**(parameters or {}), "type": "object"}
    # As in tags, the model invents no arguments unless the schema asks for it.
    if _declares_every_key(schema):
        schema.setdefault("additionalProperties", False)
    return json_rule(grammar, schema, parameters, lenient)


def _declares_every_key(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    )
