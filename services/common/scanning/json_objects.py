"""Reads calls and arguments that are written as JSON.

Arguments stream out before the model has finished them, so they are mended on the way: whatever it writes,
the client gets one JSON object.
"""

import json
import re

from fourstroke.common.markup import TOOL_NAME
from fourstroke.common.scanning.scanner import SPACE, Read, Scanner, Sink
from fourstroke.common.scanning.values import escape, json_type, quote

_AFTER_KEY = re.compile(r"[\s:]+")
_AFTER_VALUE = re.compile(r"[\s,]+")
_HEX = re.compile(r"[0-9a-fA-F]+")
_CLOSER = {"{": "}", "[": "]"}


class JsonReader:
    def __init__(self, scanner: Scanner, *ends: str) -> None:
        """Outside a string, each of `ends` closes whatever is open."""
        self._scanner = scanner
        self._ends = ends
        self._tags = [end for end in ends if end.startswith("<")]

    def read_head(self) -> Read[tuple[str, str | None]]:
        """A call's object, up to its name: that name or "", and the members of any arguments before it."""
        scanner = self._scanner
        yield from scanner.take_run(SPACE)
        if not (yield from scanner.take("{")):
            return "", None
        if (yield from self._take_key('"type"')) and not (yield from scanner.take('"function"')):
            return "", None
        members: list[str] = []
        if are_early := (yield from self.take_arguments_key()) and (yield from scanner.take("{")):
            yield from self._copy_members(members.append)
        if not (yield from self._take_key('"name"')) or not (yield from scanner.take('"')):
            return "", None
        name = yield from scanner.take_run(TOOL_NAME)
        return name if (yield from scanner.take('"')) else "", "".join(members) if are_early else None

    def take_arguments_key(self) -> Read[str]:
        return (yield from self._take_key('"arguments"', '"parameters"'))

    def copy_arguments(self, write: Sink) -> Read[str]:
        """Write the members of the object that comes next. Returns a string that stands in its place."""
        opener = yield from self._scanner.take("{", '"', "null")
        if opener == "{":
            yield from self._copy_members(write)
        return (yield from self._copy_quoted_members(write)) if opener == '"' else ""

    def _take_key(self, *keys: str) -> Read[str]:
        yield from self._scanner.take_run(_AFTER_VALUE)
        if key := (yield from self._scanner.take(*keys)):
            yield from self._scanner.take_run(_AFTER_KEY)
        return key

    def _copy_quoted_members(self, write: Sink) -> Read[str]:
        """For arguments in a string, as on OpenAI's wire. Returns the string if it holds no object."""
        parts: list[str] = []
        yield from self._copy_string(parts.append)
        text: str = json.loads("".join(parts)).encode(errors="replace").decode().strip()
        if json_type(text) != "object":
            return text
        write(text[1:-1])
        return ""

    def _copy_members(self, write: Sink) -> Read[None]:
        """Copy the inside of an object whose opening brace was taken, and take its closing one."""
        scanner = self._scanner
        closers: list[str] = []
        separator = ""
        while True:
            yield from scanner.take_run(_AFTER_VALUE)
            if (yield from scanner.peek(*self._ends)) or scanner.exhausted:
                write("".join(reversed(closers)))
                return
            if (yield from scanner.take("}", "]")):
                if not closers:
                    return
                write(closers.pop())
                separator = ", "
                continue
            write(separator)
            if closers[-1:] != ["]"]:
                yield from self._copy_key(write)
            if opener := (yield from scanner.take("{", "[")):
                write(opener)
                closers.append(_CLOSER[opener])
            else:
                yield from self._copy_scalar(write)
            separator = "" if opener else ", "

    def _copy_key(self, write: Sink) -> Read[None]:
        if (yield from self._scanner.take('"')):
            yield from self._copy_string(write)
        else:
            write(quote((yield from self._take_bare(":"))))
        yield from self._scanner.take_run(_AFTER_KEY)
        write(": ")

    def _copy_scalar(self, write: Sink) -> Read[None]:
        if (yield from self._scanner.take('"')):
            yield from self._copy_string(write)
        else:
            text = yield from self._take_bare()
            write(text if json_type(text) else quote(text))

    def _take_bare(self, *more_ends: str) -> Read[str]:
        return (yield from self._scanner.take_until(",", "}", "]", "\n", *self._tags, *more_ends)).strip()

    def _copy_string(self, write: Sink) -> Read[None]:
        """Copy a string whose opening quote was taken. A backslash that starts no escape is a backslash."""
        scanner = self._scanner
        write('"')
        while (yield from scanner.pass_until(lambda text: write(escape(text)), '"', "\\")) == "\\":
            yield from scanner.take("\\")
            escaped = yield from scanner.take(*'"\\/bfnrtu')
            digits = (yield from scanner.take_run(_HEX)) if escaped == "u" else ""
            is_escape = len(digits) >= 4 if escaped == "u" else bool(escaped)
            write(("\\" if is_escape else "\\\\") + escaped + digits)
        yield from scanner.take('"')
        write('"')
