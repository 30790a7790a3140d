"""Reads text that is still arriving.

Parsers are generators, written as if the text were whole: each read yields until enough has arrived to
decide it. A read leaves at most the start of a tag in the buffer, so no text is scanned over and over.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Read: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

SPACE = re.compile(r"\s+")


class Scanner:
    def __init__(self) -> None:
        self.ended = False  # no more text will arrive
        self._text = ""
        self._position = 0
        self._recorded: list[str] | None = None

    def append(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._position == len(self._text)

    def peek(self, *literals: str) -> Read[str]:
        """The literal that comes next, or "" if none does."""
        while True:
            for literal in literals:
                if self._text.startswith(literal, self._position):
                    return literal
            if self.ended or not self._may_become(self._position, literals):
                return ""
            yield

    def take(self, *literals: str) -> Read[str]:
        literal = yield from self.peek(*literals)
        return self._advance(self._position + len(literal))

    def take_run(self, characters: re.Pattern[str]) -> Read[str]:
        """The longest run, possibly empty, of a pattern like `[abc]+`."""
        parts = []
        while True:
            if run := characters.match(self._text, self._position):
                parts.append(self._advance(run.end()))
            if self.ended or self._position < len(self._text):
                return "".join(parts)
            yield

    def pass_until(self, sink: Sink, *marks: str) -> Read[str]:
        """Hand text to `sink` up to the first mark, which is left unread; "" if the text ends first.

        A mark is one character or a tag.
        """
        while True:
            found = _any_of(marks).search(self._text, self._position) if marks else None
            end = found.start() if found else len(self._text)
            if not found and not self.ended:
                tag = self._text.rfind("<", self._position)
                end = tag if tag >= 0 and self._may_become(tag, marks) else end
            if end > self._position:
                sink(self._advance(end))
            if found or self.ended:
                return found[0] if found else ""
            yield

    def take_until(self, *marks: str) -> Read[str]:
        parts: list[str] = []
        yield from self.pass_until(parts.append, *marks)
        return "".join(parts)

    def pass_enclosed(self, sink: Sink, closer: str, *followers: str) -> Read[str]:
        """Hand over a bare value. It may hold its own `closer`, which counts only before `followers`.

        Returns the closer and the white space after it; "" if the text ends first.
        """
        while (yield from self.pass_until(sink, closer)):
            yield from self.take(closer)
            space = yield from self.take_run(SPACE)
            if (yield from self.peek(*followers)) or self.exhausted:
                return closer + space
            sink(closer + space)
        return ""

    def skip(self, *literals: str) -> Read[bool]:
        """Take a literal, or as much of one as there is when the text ends."""
        if (yield from self.take(*literals)):
            return True
        return self._may_become(self._position, literals) and bool(self._advance(len(self._text)))

    def record(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """The text that was taken since `record`."""
        recorded, self._recorded = self._recorded, None
        return "".join(recorded or ())

    def put_back(self, text: str) -> None:
        self._text, self._position = text + self._text[self._position :], 0

    def _may_become(self, start: int, literals: tuple[str, ...]) -> bool:
        rest = self._text[start:]
        return any(literal.startswith(rest) for literal in literals)

    def _advance(self, end: int) -> str:
        taken, self._position = self._text[self._position : end], end
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken


@cache
def _any_of(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, marks)))
