"""Splits a model's text into reasoning, content and tool calls as it arrives."""

from collections.abc import Mapping
from typing import Literal

from fourstroke.common.formats import BY_NUMBER, TAGS, formats_by_opener
from fourstroke.common.formats.base import ToolFormat
from fourstroke.common.markup import THINK_CLOSE, THINK_OPEN
from fourstroke.common.scanning.scanner import SPACE, Read, Scanner
from fourstroke.detok.margins import Margins
from fourstroke.v1.detok_pb2 import THINKING_OPEN, Decoding

Kind = Literal["reasoning", "content", "call_name", "call_arguments", "call_end"]  # the fields of a Piece
Part = tuple[Kind, str]  # the tags and margins of reasoning each appear as empty reasoning


class OutputParser:
    def __init__(self, decoding: Decoding) -> None:
        self.schemas: Mapping[str, str] = decoding.tool_schemas
        self._decoding = decoding
        self._scanner = Scanner()
        own = BY_NUMBER[decoding.tool_format] if decoding.tool_format else None
        self._formats = formats_by_opener(own) if own else {}
        self.tags = (
            TAGS.union(self._formats) if own or decoding.thinking else ()
        )  # to be fed, even if special
        self._bare_format = own if own and not own.opener else None
        self._reasoning = decoding.thinking == THINKING_OPEN
        self._think_is_open = self._reasoning  # a call ends the reasoning, but its closing tag may follow
        self._may_call_bare = not self._reasoning
        self._thoughts = Margins(drops_first=decoding.trim_reasoning, holds_last=decoding.trim_reasoning)
        self._content = Margins(drops_first=False, holds_last=own is not None)
        self._in_call = self._cut = False
        self._parts: list[Part] = []
        self._turn = self._read_turn()

    def feed(self, text: str) -> list[Part]:
        self._scanner.append(text)
        next(self._turn, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut: bool) -> list[Part]:
        """Release what was held back. An open call is closed, unless the output was `cut` short."""
        self._scanner.ended, self._cut = True, cut
        return self.feed("")

    def open_call(self, name: str) -> None:
        self._scanner.stop_recording()
        self._reasoning, self._in_call = False, True
        self._content.meet_call()
        self._parts += [("call_name", name), ("call_arguments", "{")]

    def write_arguments(self, fragment: str) -> None:
        if not self._cut:  # what a format adds once the text has ended would mend the call
            self._parts.append(("call_arguments", fragment))

    def _read_turn(self) -> Read[None]:
        scanner = self._scanner
        if self._decoding.thinking:
            space = "" if self._reasoning else (yield from scanner.take_run(SPACE))
            if (yield from scanner.take(THINK_OPEN)):  # also where the prompt has one already
                self._reasoning, self._think_is_open, self._may_call_bare = True, True, False
                self._write_prose("")
            elif space:
                self._write_prose(space)
        while True:
            if self._bare_format and self._may_call_bare:
                self._write_prose((yield from scanner.take_run(SPACE)))
                self._may_call_bare = False
                if (yield from scanner.peek("{")):
                    yield from self._read_call(self._bare_format, "")
                    continue
            tags = [THINK_CLOSE] * self._think_is_open + [*self._formats]
            if not (tag := (yield from scanner.pass_until(self._write_prose, *tags))):
                break
            yield from scanner.take(tag)
            if tag == THINK_CLOSE:
                self._close_reasoning()
            else:
                yield from self._read_call(self._formats[tag], tag)
        if rest := (self._thoughts if self._reasoning else self._content).release():
            self._parts.append(("reasoning" if self._reasoning else "content", rest))

    def _close_reasoning(self) -> None:
        if self._reasoning:
            self._parts.append(("reasoning", ""))
            self._content.drops_first = self._decoding.trim_content
        self._reasoning = self._think_is_open = False
        self._may_call_bare = True

    def _read_call(self, tool_format: ToolFormat, opener: str) -> Read[None]:
        scanner = self._scanner
        scanner.record()
        stray = yield from tool_format.read_call(scanner, opener, self)
        if not self._in_call:
            # A bare format's tag is a special token, which is no part of the text.
            self._write_false_start((opener if tool_format.opener else "") + scanner.stop_recording())
            return
        self._in_call = False
        if self._cut:
            yield from scanner.take_until()
            return
        self._parts += [("call_arguments", "}"), ("call_end", "")]
        self._write_prose(stray)
        space = yield from scanner.take_run(SPACE)
        if not (yield from scanner.skip(*tool_format.trailers)):
            self._write_prose(space)
        self._may_call_bare = True

    def _write_false_start(self, text: str) -> None:
        before, closed, after = text.partition(THINK_CLOSE) if self._think_is_open else (text, "", "")
        self._write_prose(before)
        if closed:
            self._close_reasoning()
            self._write_prose(after)
        self._may_call_bare = False

    def _write_prose(self, text: str) -> None:
        if self._reasoning:
            self._parts.append(("reasoning", self._thoughts.feed(text)))
        elif text := self._content.feed(text):
            self._parts.append(("content", text))
