"""The tools of the Responses API as plain functions, which is all that a chat template knows."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import describe_tool, read_arguments
from fourstroke.gateway.protocol.schema import ByType, Many, Name, OtherType, Shape

_INPUT = "input"  # the one argument of a custom tool
_INPUT_OPENING = re.compile(rf'\{{\s*"{_INPUT}"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u(?!d[89a-f])[0-9a-f]{4})*', re.I
)


class ResponsesFunction(Shape):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class InputFormat(Shape):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Shape):
    """Takes free text instead of JSON, as Codex's apply_patch does."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat | None = None

    def definition(self) -> Json:
        about = "The tool's whole input, as raw text."
        if self.format and self.format.definition:
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {_INPUT: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": properties, "required": [_INPUT]}
        return {"description": self.description, "parameters": parameters}


class NamespaceTool(Shape):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Many[Annotated[ResponsesFunction | CustomTool, ByType()]]


AnyTool = Annotated[ResponsesFunction | CustomTool | NamespaceTool | OtherType, ByType()]


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self._origins: dict[str, Origin] = {}
        self._definitions: dict[str, Json] = {}
        for tool in tools:
            if isinstance(tool, NamespaceTool):
                for place, member in enumerate(tool.tools):
                    self._add(member, tool.name, preface="" if place else tool.description)
            elif not isinstance(tool, OtherType):  # a hosted tool, which nothing here could run
                self._add(tool)

    @property
    def definitions(self) -> list[Json]:
        return list(self._definitions.values())

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def _add(
        self, tool: ResponsesFunction | CustomTool, namespace: str | None = None, preface: str = ""
    ) -> None:
        name, fields = flat_name(tool.name, namespace), tool.definition()
        origin = Origin(tool.name, namespace, isinstance(tool, CustomTool))
        if self._origins.setdefault(name, origin) != origin:
            raise ApiError(f"Two tools would both be called {quote(name)}; rename one.", "tools")
        if preface:
            fields["description"] = f"{preface}\n\n{fields['description'] or ''}".rstrip()
        self._definitions[name] = describe_tool(name=name, **fields)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """A model may misname a lone argument. Anything else is passed on whole, for the tool to object to."""
    fields = read_arguments(arguments)
    text = next(iter(fields.values()), "") if len(fields) < 2 else fields.get(_INPUT)
    return text if isinstance(text, str) else arguments


class InputReader:
    """Follows a custom tool's input while its arguments arrive as JSON."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = False
        self._given = 0

    def feed(self, fragment: str) -> str:
        if len(self._unread) > 64:  # no escape or opening is this long: the string is over, or never came
            return ""
        self._unread += fragment
        if not self._opened and (opening := _INPUT_OPENING.match(self._unread)):
            self._opened, self._unread = True, self._unread[opening.end() :]
        if not self._opened or not (whole := _WHOLE_CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        self._given += len(text)
        return text

    def rest(self, arguments: str) -> str:
        return custom_input(arguments)[self._given :]
