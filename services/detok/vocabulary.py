"""The tokens' spellings, packed to stay resident in a few megabytes."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.formats import FORMATS, TAGS
from fourstroke.common.spellings import read_spellings


class _Table:
    """A list of byte strings without an object for each. Past its end, every entry is empty."""

    def __init__(self, entries: list[bytes]) -> None:
        self._data = b"".join(entries)
        self._starts = array("I", accumulate(map(len, entries), initial=0))

    def __getitem__(self, index: int) -> bytes:
        if index + 1 >= len(self._starts):
            return b""
        return self._data[self._starts[index] : self._starts[index + 1]]


@dataclass(frozen=True)
class OutputVocabulary:
    inner: _Table
    first: _Table
    special: frozenset[int]
    special_tags: Mapping[str, int] = field(default_factory=dict)  # those that spell markup for a parser

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "OutputVocabulary":
        inner, first, special = read_spellings(checkpoint, as_text=())
        markup = {tag.encode() for tag in TAGS.union(*(each.openers for each in FORMATS))}
        tags = {inner[token].decode(): token for token in special if inner[token] in markup}
        table = _Table(inner)
        return cls(table, table if first is inner else _Table(first), special, tags)
