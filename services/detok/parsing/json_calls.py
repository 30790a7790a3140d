"""Qwen's tool calls: <tool_call>{"name": NAME, "arguments": {K: V}}</tool_call>.

Arguments stream out before the model has finished them, so they are mended on the way: whatever it writes,
the client gets one JSON object.
"""

import json
import re

from fourstroke.common.markup import CALL_CLOSE, CALL_OPEN, TOOL_NAME
from fourstroke.detok.parsing.scanner import SPACE, Read, Scanner, Sink
from fourstroke.detok.parsing.values import escape, json_type, quote

_NAME_KEY = '"name"'
_ARGUMENTS_KEYS = ('"arguments"', '"parameters"')
_AFTER_KEY = re.compile(r"[\s:]+")
_AFTER_VALUE = re.compile(r"[\s,]+")
_AFTER_ARGUMENTS = re.compile(r"[\s,}]+")
_HEX = re.compile(r"[0-9a-fA-F]+")
_CLOSER = {"{": "}", "[": "]"}


class JsonCalls:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._early_members: list[str] = []  # of arguments that were written before the name

    def read_name(self) -> Read[str]:
        scanner = self._scanner
        self._early_members = []
        yield from scanner.take_run(SPACE)
        if not (yield from scanner.take("{")):
            return ""
        if (yield from self._take_key(*_ARGUMENTS_KEYS)) and (yield from scanner.take("{")):
            yield from self._copy_members(self._early_members.append)
        if not (yield from self._take_key(_NAME_KEY)) or not (yield from scanner.take('"')):
            return ""
        name = yield from scanner.take_run(TOOL_NAME)
        return name if (yield from scanner.take('"')) else ""

    def read_arguments(self, name: str, write: Sink) -> Read[str]:
        scanner = self._scanner
        stray = ""
        if self._early_members:
            write("".join(self._early_members))
        elif (yield from self._take_key(*_ARGUMENTS_KEYS)):
            opener = yield from scanner.take("{", '"', "null")
            if opener == "{":
                yield from self._copy_members(write)
            elif opener == '"':
                stray = yield from self._copy_quoted_members(write)
        yield from scanner.take_run(_AFTER_ARGUMENTS)
        stray += yield from scanner.take_until(CALL_CLOSE, CALL_OPEN)
        yield from scanner.take(CALL_CLOSE)
        return stray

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
            if (yield from scanner.peek(CALL_CLOSE)) or scanner.exhausted:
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
        return (yield from self._scanner.take_until(",", "}", "]", "\n", CALL_CLOSE, *more_ends)).strip()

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
