"""The tools of the Messages API as plain functions."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from fourstroke.common.formats.base import to_json
from fourstroke.gateway.api.messages.builtin_tools import describe_builtin
from fourstroke.gateway.api.tools import check_hosted, unknown_tool
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import describe_tool
from fourstroke.gateway.protocol.schema import ByType, Label, Many, Name, Shape

_HOSTED = re.compile(
    r"(web_search|web_fetch|code_execution|advisor|tool_search_tool_(regex|bm25))_\d{8}"
    r"|tool_search_tool_(regex|bm25)|mcp_toolset"
)


class ToolOptions(Shape):
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: Many[Json] = Field(default_factory=list)

    def describe(self, name: str, description: str | None, parameters: Json | None, may_defer: bool) -> Json:
        examples = [f"Example input: {to_json(example)}" for example in self.input_examples]
        return describe_tool(
            name=name,
            description="\n".join(filter(None, [description, *examples])) or description,
            parameters=parameters,
            strict=self.strict,
            defer_loading=self.defer_loading if may_defer else None,
        )


class ClientTool(ToolOptions):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json | None = None

    @property
    def is_hosted(self) -> bool:
        return False

    def definition(self, may_defer: bool) -> Json:
        return self.describe(self.name, self.description, self.input_schema, may_defer)


class TypedTool(ToolOptions):
    """Anthropic defines it, and either runs it too or leaves that to the client."""

    type: Label
    name: str = ""

    @property
    def is_hosted(self) -> bool:
        return bool(_HOSTED.fullmatch(self.type))

    def definition(self, may_defer: bool) -> Json:
        if not (builtin := describe_builtin(self.type)):
            raise unknown_tool(self.type)
        return self.describe(self.name or builtin.name, builtin.description, builtin.parameters, may_defer)


AnyTool = Annotated[ClientTool | TypedTool, ByType()]


class ChangedTool(Shape):
    """Either names a tool that is known, or defines one."""

    name: str = ""
    definition: AnyTool | None = None


class ToolChangeBlock(Shape):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


def describe_tools(tools: Sequence[AnyTool], changes: Sequence[ToolChangeBlock]) -> list[Json]:
    """A template lists tools in one place, so a change in mid-conversation applies to all of it."""
    # A hosted tool search is ignored like any hosted tool, so it could never reveal a deferred one.
    may_defer = not any(tool.type.startswith("tool_search") for tool in tools)
    known = {_name_of(tool): tool for tool in tools if not tool.is_hosted}
    offered = {name: (tool, may_defer) for name, tool in known.items()}
    for change in changes:
        name = change.tool.name
        if (defined := change.tool.definition) and not defined.is_hosted:
            known[name := _name_of(defined)] = defined
        if change.type == "tool_removal":
            offered.pop(name, None)
        elif name in known:
            offered[name] = known[name], False
    definitions = [tool.definition(defers) for tool, defers in offered.values()]
    check_hosted([tool.type for tool in tools if tool.is_hosted], definitions)
    return definitions


def _name_of(tool: ClientTool | TypedTool) -> str:
    name: str = tool.name or tool.definition(may_defer=False)["name"]
    return name
