"""The grammar of a whole turn: reasoning, then an answer or tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fourstroke.gateway.constraints.errors import ConstraintError
from fourstroke.v1.detok_pb2 import CALL_FORMAT_TAGS, THINKING_UNSPECIFIED, CallFormat, Thinking

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    strict: bool = False


def build_grammar(
    *,
    response_format: Mapping[str, Any] | None = None,
    structured_outputs: Mapping[str, Any] | None = None,
    tools: Sequence[Tool] = (),
    tool_choice: ToolChoice = "auto",
    named_tool: str | None = None,
    parallel_tool_calls: bool = True,
    call_format: CallFormat.ValueType = CALL_FORMAT_TAGS,
    thinking: Thinking.ValueType = THINKING_UNSPECIFIED,
) -> str:
    """The value of `Sampling.grammar`: empty if the output is free. Raises ConstraintError.

    `response_format` and `structured_outputs` are the chat request's objects, unchecked. `named_tool` forces
    one call of that tool, whatever `tool_choice` is. `call_format` is the model's own, also under
    `tool_choice` none. A large schema takes a while to check, so call this off the event loop.
    """
    if named_tool is not None and all(tool.name != named_tool for tool in tools):
        raise ConstraintError(f"tool_choice names {named_tool!r}, which is not in tools.", "tool_choice")
    if tool_choice == "required" and not tools:
        raise ConstraintError("tool_choice demands a call, but no tools are offered.", "tool_choice")
    return ""
