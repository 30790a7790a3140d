"""What has changed since the last commit."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import NamedTuple


class BlockNote(NamedTuple):
    """A block held the prefix with this digest once `step` had run."""

    block: int
    digest: bytes
    step: int
    depth: int  # among notes of one step, the deepest is evicted first


# A note's fields. Plain tuples are made as they are read, and many times faster.
Notes = Iterable[tuple[int, bytes, int, int]]


@dataclass
class Journal:
    changed: set[str] = field(default_factory=set)
    released: set[str] = field(default_factory=set)  # before any change under the same id
    notes: dict[str, list[Notes]] = field(default_factory=dict)  # by lane: blocks that left a table
    patches: list[tuple[str, int, bytes]] = field(default_factory=list)  # of a tier's record, at an offset
    # The latest table that was noted, by lane, first block and step.
    _tables: dict[tuple[str, int, int], tuple[list[int], list[bytes]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.changed or self.released or self.notes or self.patches)

    def note_blocks(self, lane: str, blocks: list[int], digests: list[bytes], step: int) -> None:
        """Choices that end together note the blocks of their prompt once."""
        if not digests:
            return
        blocks, key = blocks[: len(digests)], (lane, blocks[0], step)
        noted, theirs = self._tables.get(key, ([], []))
        self._tables[key] = blocks, digests
        depths = range(min(len(noted), len(blocks)))
        start = bisect_left(depths, True, key=lambda at: (noted[at], theirs[at]) != (blocks[at], digests[at]))
        if noted[:start] != blocks[:start]:
            start = 0
        notes = zip(blocks[start:], digests[start:], repeat(step), count(start), strict=False)
        self.notes.setdefault(lane, []).append(notes)

    def forget_caches(self) -> None:
        self.notes, self.patches, self._tables = {}, [], {}

    def take(self) -> "Journal":
        taken = Journal(self.changed, self.released, self.notes, self.patches)
        self.changed, self.released = set(), set()
        self.forget_caches()
        return taken
