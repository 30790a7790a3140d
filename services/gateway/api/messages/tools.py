"""The tools of the Messages API as plain functions."""

from collections.abc import Sequence
from typing import Annotated, Literal

from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import describe_tool
from fourstroke.gateway.protocol.schema import ByType, Name, OtherType, Shape


class ClientTool(Shape):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def definition(self, may_defer: bool) -> Json:
        return describe_tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
            defer_loading=self.defer_loading if may_defer else None,
        )


AnyTool = Annotated[ClientTool | OtherType, ByType()]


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
    known = {tool.name: tool for tool in tools if isinstance(tool, ClientTool)}
    offered = {name: tool.definition(may_defer) for name, tool in known.items()}
    for change in changes:
        name = change.tool.name
        if isinstance(defined := change.tool.definition, ClientTool):
            name, known[defined.name] = defined.name, defined
        if change.type == "tool_removal":
            offered.pop(name, None)
        elif name in known:
            offered[name] = known[name].definition(may_defer=False)
    return list(offered.values())
