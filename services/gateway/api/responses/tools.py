"""The tools of the Responses API as plain functions, which is all that a chat template knows."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from fourstroke.gateway.api.responses.builtin_tools import BUILTIN_TOOLS
from fourstroke.gateway.api.tools import check_hosted, custom_parameters, unknown_tool
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import describe_tool
from fourstroke.gateway.protocol.schema import ByType, Label, Many, Name, OtherType, Shape

HOSTED = re.compile(
    r"web_search(_preview)?(_\d{4}_\d\d_\d\d)?"
    r"|file_search|code_interpreter|image_generation|mcp|clock|programmatic_tool_calling"
)


class ResponsesFunction(Shape):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def definition(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class InputFormat(Shape):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Shape):
    """Takes free text instead of JSON, as Codex's apply_patch does."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None

    def definition(self) -> Json:
        shape = self.format or InputFormat()
        return {
            "description": self.description,
            "parameters": custom_parameters(shape.syntax, shape.definition),
        }


class NamespaceTool(Shape):
    type: Literal["namespace"]
    name: Annotated[Label, Field(min_length=1)]  # which becomes a part of each member's
    description: str = ""
    tools: Many[Annotated[ResponsesFunction | CustomTool, ByType()]]


class Skill(Shape):
    name: str = ""
    description: str = ""
    path: str = ""


class ShellEnvironment(Shape):
    type: str = "local"
    skills: Many[Skill] = Field(default_factory=list)


class WorkspaceTool(Shape):
    type: Literal["shell", "local_shell", "apply_patch"]
    environment: ShellEnvironment | None = None

    def definition(self) -> Json:
        """Strict, because SDKs cannot read an item whose arguments have another shape."""
        builtin = BUILTIN_TOOLS[self.type]
        skills = self.environment.skills if self.environment else []
        lines = [f"The skill {skill.name} is in {skill.path}: {skill.description}" for skill in skills]
        parameters = builtin.parameters | {"additionalProperties": False}
        return {
            "description": "\n".join([builtin.description, *lines]),
            "parameters": parameters,
            "strict": True,
        }


class SearchTool(Shape):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None

    def definition(self) -> Json:
        builtin = BUILTIN_TOOLS[self.type]
        return {
            "description": self.description or builtin.description,
            "parameters": self.parameters or builtin.parameters,
        }


CallableTool = ResponsesFunction | CustomTool | WorkspaceTool | SearchTool
AnyTool = Annotated[CallableTool | NamespaceTool | OtherType, ByType()]


def is_hosted(tool: AnyTool) -> bool:
    if isinstance(tool, WorkspaceTool):
        return tool.environment is not None and tool.environment.type != "local"
    return tool.execution == "server" if isinstance(tool, SearchTool) else bool(HOSTED.fullmatch(tool.type))


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    type: str = "function"

    @property
    def flat_name(self) -> str:
        return flat_name(self.name, self.namespace)


class Toolbox:
    def __init__(self, offered: Sequence[AnyTool], found: Sequence[AnyTool]) -> None:
        """What a search `found` is shown in its result, which leaves the cached prefix as it was."""
        self._origins: dict[str, Origin] = {}
        self._definitions: dict[str, Json] = {}
        searches = any(isinstance(tool, SearchTool) and not is_hosted(tool) for tool in offered)
        for origin, tool, preface in callable_tools(found):
            self._add(origin, tool, preface, deferred=True)
        for origin, tool, preface in callable_tools(offered):
            self._add(origin, tool, preface, deferred=searches and bool(getattr(tool, "defer_loading", None)))
        check_hosted([tool.type for tool in offered if is_hosted(tool)], self.definitions)

    @property
    def definitions(self) -> list[Json]:
        return sorted(self._definitions.values(), key=lambda definition: "defer_loading" in definition)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def _add(self, origin: Origin, tool: CallableTool, preface: str, deferred: bool) -> None:
        name, fields = origin.flat_name, tool.definition()
        if self._origins.setdefault(name, origin) != origin:
            raise ApiError(f"Two tools would both be called {quote(name)}; rename one.", "tools")
        if preface:
            fields["description"] = f"{preface}\n\n{fields['description'] or ''}".rstrip()
        self._definitions.pop(name, None)
        self._definitions[name] = describe_tool(name=name, **fields, defer_loading=deferred or None)


def callable_tools(tools: Sequence[AnyTool]) -> Iterator[tuple[Origin, CallableTool, str]]:
    """A namespace's description comes with its first member."""
    for tool in tools:
        if is_hosted(tool):
            continue
        if isinstance(tool, OtherType):
            raise unknown_tool(tool.type)
        if isinstance(tool, NamespaceTool):
            for place, member in enumerate(tool.tools):
                yield Origin(member.name, tool.name, member.type), member, "" if place else tool.description
        else:
            yield Origin(getattr(tool, "name", tool.type), None, tool.type), tool, ""


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
