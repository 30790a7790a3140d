"""What a format of tool calls states once, so that prompts, grammars and the parser cannot disagree."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.common.scanning.scanner import Read, Scanner

Fields = Mapping[str, Any]  # a tool's definition, or a call's arguments
Vouch = Callable[[str], str]  # marks text as the server's own, in which special tokens count


class ArgumentTags(NamedTuple):
    """Arguments that are written one by one, strings bare and other values as JSON."""

    before_key: str
    before_string: str  # from the key to its value
    before_json: str
    after_value: str
    between: str = ""
    not_in_keys: tuple[str, ...] = ()


class CallSink(Protocol):
    schemas: Mapping[str, str]  # each offered tool's parameters, as JSON

    def open_call(self, name: str) -> None:
        """What has been read is the beginning of a call. Until then it may yet be text."""

    def write_arguments(self, fragment: str) -> None:
        """The next part of the members of the call's JSON object."""


class ToolFormat(ABC):
    """A call is `opener before_name NAME after_name ARGUMENTS after_arguments`.

    Grammars are written from those parts, and take each new line in them for optional.
    """

    number: int  # in Decoding.tool_format
    parser_names: tuple[str, ...]  # vLLM's

    opener: str  # empty if a call is a bare JSON object, which only begins an answer
    before_name = ""
    after_name = ""
    argument_tags: ArgumentTags | None = None  # None: the arguments are one JSON object
    after_arguments: str
    closer = ""  # if there is one, a turn's calls stand together between one opener and it
    between_calls = "\n"
    one_call_per_turn = False

    openers: tuple[str, ...]  # every tag at which the parser looks for a call
    trailers: tuple[str, ...] = ()  # markup that may follow a whole call
    tags: tuple[str, ...] = ()  # the parts of the markup that a tokenizer may have tokens for

    model_types: tuple[str, ...] = ()  # that are published without a chat template, and get this one:
    template = ""

    @abstractmethod
    def is_written_by(self, template: str) -> bool:
        """Whether a chat template's source shows this format."""

    @abstractmethod
    def read_call(self, scanner: Scanner, opener: str, call: CallSink) -> Read[str]:
        """Read on from `opener`, which has been taken. Returns text inside the call that fits nowhere."""

    def list_tools(self, system: str, tools: Sequence[Fields], vouch: Vouch) -> str:
        """The system message, for a template that does not show tools."""
        shown = ("name", "description", "parameters")
        lines = "\n".join(to_json({key: tool[key] for key in shown if key in tool}) for tool in tools)
        example = self.write_calls("", [("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})], vouch)
        listed = f"You can use these tools:\n<tools>\n{lines}\n</tools>\n\nTo call one, write:\n{example}"
        return f"{system}\n\n{listed}" if system else listed

    def write_calls(self, text: str, calls: Iterable[tuple[str, Fields]], vouch: Vouch) -> str:
        """An assistant's message, for a template that does not show calls."""
        opener = vouch(self.opener)
        joint = self.between_calls + ("" if self.closer else opener)
        written = joint.join(self._write_call(name, arguments, vouch) for name, arguments in calls)
        return self.text_before_calls(text) + opener + written + vouch(self.closer)

    def text_before_calls(self, text: str) -> str:
        return text and f"{text}\n"

    def _write_call(self, name: str, arguments: Fields, vouch: Vouch) -> str:
        if tags := self.argument_tags:
            written = tags.between.join(_write_argument(tags, *each, vouch) for each in arguments.items())
        else:
            written = to_json(arguments)
        return vouch(self.before_name) + name + vouch(self.after_name) + written + vouch(self.after_arguments)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """json.dumps would hold the GIL throughout. This breaks off once it is too long for any prompt."""
    written = io.StringIO()
    for chunk in json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value):
        written.write(chunk[: MOST_CHARACTERS + 1])
        if written.tell() > MOST_CHARACTERS:
            break
    return written.getvalue()


def _write_argument(tags: ArgumentTags, key: str, value: Any, vouch: Vouch) -> str:
    before, text = (
        (tags.before_string, value) if isinstance(value, str) else (tags.before_json, to_json(value))
    )
    return vouch(tags.before_key) + key + vouch(before) + text + vouch(tags.after_value)
