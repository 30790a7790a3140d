"""What has changed since the last commit."""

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

    def __bool__(self) -> bool:
        return bool(self.changed or self.released or self.notes or self.patches)

    def note_blocks(self, lane: str, blocks: list[int], digests: list[bytes], step: int) -> None:
        if digests:
            notes = zip(blocks[: len(digests)], digests, repeat(step), count(), strict=False)
            self.notes.setdefault(lane, []).append(notes)

    def forget_caches(self) -> None:
        self.notes, self.patches = {}, []

    def take(self) -> "Journal":
        taken = Journal(self.changed, self.released, self.notes, self.patches)
        self.changed, self.released, self.notes, self.patches = set(), set(), {}, []
        return taken
