"""Closes a request's reasoning once it has had its tokens.

Reasoning opens and ends where detok's parser says, which reads text. So this reads the tokens' text too, and
finds a tag however the model has spelt it.
"""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from fourstroke.common.formats import BY_NUMBER, formats_by_opener
from fourstroke.common.formats.base import ToolFormat
from fourstroke.common.markup import THINK_CLOSE, THINK_OPEN
from fourstroke.common.scanning.scanner import Scanner
from fourstroke.v1 import request_pb2

LONGEST_CALL_HEAD = 1024  # characters after a call's opening tag, within which its name must be complete


class _Place(NamedTuple):
    spent: int | None  # tokens of reasoning; None while it may yet open
    text: str = ""  # as much of the end as may be part of a tag, or of a call's head
    unfinished: bytes = b""  # of a character
    may_be_call: bool = False


class Reasoning:
    def __init__(
        self,
        budget: request_pb2.ThinkingBudget,
        spell: Callable[[int], bytes],
        continuations: Sequence[int] = (),
    ) -> None:
        """`continuations` are the tokens that only go on with a character. Without them, one may be cut."""
        self._tokens = budget.tokens
        self._closing = list(budget.closing)
        self._spell = spell
        self._continuations = continuations
        *self._closing_starts, whole = accumulate(
            (spell(token).decode(errors="replace") for token in self._closing), initial=""
        )
        if not whole.endswith(THINK_CLOSE):
            raise ValueError(f"thinking_token_budget cannot be met: this model cannot write {THINK_CLOSE}.")
        self._formats = formats_by_opener(BY_NUMBER[budget.tool_format]) if budget.tool_format else {}
        self._endings = re.compile("|".join(map(re.escape, (THINK_CLOSE, *self._formats))))
        self._longest_tag = max(map(len, (whole, *self._formats)))
        self._place: _Place | None = _Place(0 if budget.open else None)  # None once the answer has begun

    @property
    def is_over(self) -> bool:
        return self._place is None

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._place is None:
                break
            self._place = self._read(self._place, token)

    def force(self, drafts: Sequence[int]) -> dict[int, Sequence[int]]:
        """The only tokens that may follow so many of the drafts, wherever the budget leaves no others."""
        place, forced = self._place, {}
        if place is None or (place.spent or 0) + len(drafts) < self._tokens:
            return {}
        for ahead in range(1 + len(drafts)):
            if ahead and (place := self._read(place, drafts[ahead - 1])) is None:
                break
            if place.spent is not None and place.spent >= self._tokens and not place.may_be_call:
                forced[ahead] = self._close(place)
        return forced

    def _close(self, place: _Place) -> Sequence[int]:
        if place.unfinished and self._continuations:
            lead = place.unfinished[0]
            missing = 2 + (lead >= 0xE0) + (lead >= 0xF0) - len(place.unfinished)
            return [token for token in self._continuations if len(self._spell(token)) <= missing]
        starts = enumerate([""] if place.unfinished else self._closing_starts)
        return [self._closing[max(written for written, start in starts if place.text.endswith(start))]]

    def _read(self, place: _Place, token: int) -> _Place | None:
        data = place.unfinished + self._spell(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        text, unfinished = place.text + text, data[used:]
        if place.spent is not None:
            spent = place.spent + 1
        elif (text := text.lstrip()).startswith(THINK_OPEN):
            spent, text = 0, text.removeprefix(THINK_OPEN)
        else:
            return _Place(None, text, unfinished) if THINK_OPEN.startswith(text) else None
        while tag := self._endings.search(text):
            text = text[tag.end() :]
            if tag[0] == THINK_CLOSE or (opens := _opens_call(self._formats[tag[0]], tag[0], text)):
                return None
            if opens is None and len(text) < LONGEST_CALL_HEAD:
                return _Place(spent, tag[0] + text, unfinished, may_be_call=True)
        return _Place(spent, text[-self._longest_tag :], unfinished)


class _CallProbe:
    def __init__(self) -> None:
        self.schemas: Mapping[str, str] = {}
        self.opened = False

    def open_call(self, name: str) -> None:
        self.opened = True

    def write_arguments(self, fragment: str) -> None:
        pass


def _opens_call(tool_format: ToolFormat, opener: str, text: str) -> bool | None:
    """A call ends the reasoning, but a mere mention of its tag does not. None if it is too soon to tell."""
    scanner, probe = Scanner(), _CallProbe()
    scanner.append(text)
    waits = next(tool_format.read_call(scanner, opener, probe), "ended") is None
    return None if waits and not probe.opened else probe.opened
