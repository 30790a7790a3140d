"""Cuts a long text where that changes no token. A tokenizer takes hundreds of bytes for each that it reads.

A cut is at the end of a word, and is tried first. The next slice begins a little earlier, so that whatever a
tokenizer does at the start of a text falls on tokens that are already known.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

SLICE_CHARACTERS = 1 << 16
MOST_UNBROKEN_BYTES = 1 << 20
_OVERLAP = 256  # characters
_WORD_END = re.compile(r"[^\W_](?=\W)")

Encode = Callable[[str], list[int]]


class TextSlice(NamedTuple):
    text: str
    known_tokens: int  # at its start, which belong to the slice before
    new_characters: int


class Unbroken(Exception):
    def __init__(self, text: str) -> None:
        super().__init__(f"has over {MOST_UNBROKEN_BYTES} bytes in a row in which no word ends")
        self.text = text


def slice_text(text: str, encode: Encode) -> Iterator[TextSlice]:
    """Raises Unbroken."""
    start = known = 0
    while start < len(text):
        end, known_next = _find_cut(text, start + SLICE_CHARACTERS, encode)
        if len((run := text[start + SLICE_CHARACTERS : end]).encode()) > MOST_UNBROKEN_BYTES:
            raise Unbroken(run)
        yield TextSlice(text[max(start - _OVERLAP, 0) : end], known, end - start)
        start, known = end, known_next


def _find_cut(text: str, start: int, encode: Encode) -> tuple[int, int]:
    """The first one from `start`, and how many tokens its overlap has."""
    horizon = min(start + MOST_UNBROKEN_BYTES + 1, len(text))
    while word := _WORD_END.search(text, start, horizon):
        cut = word.end()
        before = encode(text[cut - _OVERLAP : cut])
        if encode(text[cut - _OVERLAP : cut + _OVERLAP])[: len(before)] == before:
            return cut, len(before)
        start = cut + _OVERLAP
    return horizon, 0
