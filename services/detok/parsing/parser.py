"""Splits a model's text into reasoning, content and tool calls as it arrives."""

from typing import Literal, Protocol

from fourstroke.common.markup import CALL_OPEN, THINK_CLOSE, THINK_OPEN
from fourstroke.detok.parsing.json_calls import JsonCalls
from fourstroke.detok.parsing.scanner import SPACE, Read, Scanner, Sink
from fourstroke.detok.parsing.tag_calls import TagCalls
from fourstroke.v1.detok_pb2 import (
    CALL_FORMAT_JSON,
    CALL_FORMAT_TAGS,
    THINKING_OPEN,
    THINKING_OPTIONAL,
    Decoding,
    Thinking,
)

Kind = Literal["reasoning", "content", "call_name", "call_arguments", "call_end"]  # the fields of a Piece
Part = tuple[Kind, str]  # <think> and </think> each appear as empty reasoning


class CallReader(Protocol):
    def read_name(self) -> Read[str]:
        """Read on from <tool_call>. Returns the tool's name, or "" if this is no call."""

    def read_arguments(self, name: str, write: Sink) -> Read[str]:
        """Read the rest of the call, writing its JSON object's members. Returns text that fits nowhere."""


class OutputParser:
    def __init__(self, decoding: Decoding) -> None:
        self._scanner = Scanner()
        self._calls: CallReader | None = None
        if decoding.call_format == CALL_FORMAT_TAGS:
            self._calls = TagCalls(self._scanner, decoding.tool_schemas)
        elif decoding.call_format == CALL_FORMAT_JSON:
            self._calls = JsonCalls(self._scanner)
        self._reasoning = decoding.thinking == THINKING_OPEN
        self._cut = False
        self._gap = ""  # whitespace after a call: markup, unless content follows
        self._parts: list[Part] = []
        self._turn = self._read_turn(decoding.thinking)

    def feed(self, text: str) -> list[Part]:
        self._scanner.append(text)
        next(self._turn, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut: bool) -> list[Part]:
        """Release what was held back. An open call is closed, unless the output was `cut` short."""
        self._scanner.ended, self._cut = True, cut
        return self.feed("")

    def _read_turn(self, thinking: Thinking.ValueType) -> Read[None]:
        scanner = self._scanner
        if thinking == THINKING_OPTIONAL:
            space = yield from scanner.take_run(SPACE)
            self._reasoning = bool((yield from scanner.take(THINK_OPEN)))
            self._write_prose("" if self._reasoning else space)
        while True:
            tags = [THINK_CLOSE] * self._reasoning + [CALL_OPEN] * (self._calls is not None)
            tag = yield from scanner.pass_until(self._write_prose, *tags)
            if not tag:
                return
            yield from scanner.take(tag)
            if tag == THINK_CLOSE:
                self._write_prose(tag)
            elif self._calls is not None:
                yield from self._read_call(self._calls)

    def _read_call(self, calls: CallReader) -> Read[None]:
        name, opening = yield from self._scanner.record(calls.read_name())
        if not name:
            self._write_prose(CALL_OPEN + opening)
            return
        self._reasoning, self._gap = False, ""
        self._parts += [("call_name", name), ("call_arguments", "{")]
        stray = yield from calls.read_arguments(name, self._write_arguments)
        if self._cut:
            yield from self._scanner.take_until()
            return
        self._parts += [("call_arguments", "}"), ("call_end", "")]
        self._write_prose(stray)
        self._gap = yield from self._scanner.take_run(SPACE)

    def _write_arguments(self, fragment: str) -> None:
        if not self._cut:  # what a reader adds once the text has ended would mend the call
            self._parts.append(("call_arguments", fragment))

    def _write_prose(self, text: str) -> None:
        if self._reasoning:
            reasoning, closed, text = text.partition(THINK_CLOSE)
            self._parts.append(("reasoning", reasoning))
            self._reasoning = not closed
        if text:
            self._parts.append(("content", self._gap + text))
            self._gap = ""
