"""What the formats' tools share: hosted ones, free-text ones, and a short way to write a schema."""

import json
import re
from collections.abc import Sequence

from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import read_arguments

_INPUT = "input"  # the one argument of a custom tool
_INPUT_OPENING = re.compile(rf'\{{\s*"{_INPUT}"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u(?!d[89a-f])[0-9a-f]{4})*', re.I
)


def unknown_tool(kind: str) -> ApiError:
    return ApiError(f"This server does not support tools of type {quote(kind)}.", "tools")


def cannot_host(kind: str, param: str) -> ApiError:
    return ApiError(f"The tool {quote(kind)} is one that a provider runs, and this server runs none.", param)


def check_hosted(hosted: Sequence[str], others: Sequence[Json]) -> None:
    """Beside other tools a hosted one is left out. Alone, the model would make up its results."""
    if hosted and not others:
        raise cannot_host(hosted[0], "tools")


def described(kind: str, description: str, items: str | None = None) -> Json:
    return {"type": kind, "description": description} | ({"items": {"type": items}} if items else {})


def object_schema(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def custom_parameters(syntax: str | None, grammar: str | None) -> Json:
    """A custom tool takes free text instead of JSON. To the model it is a function of one string."""
    about = "The tool's whole input, as raw text."
    if grammar:
        about += f" It must match this {syntax} grammar:\n{grammar}"
    return object_schema({_INPUT: described("string", about)})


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
