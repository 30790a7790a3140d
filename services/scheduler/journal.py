"""What has changed since the last commit."""

from dataclasses import dataclass, field
from typing import NamedTuple


class BlockNote(NamedTuple):
    """A block held the prefix with this digest once `step` had run."""

    block: int
    digest: bytes
    step: int
    depth: int  # among notes of one step, the deepest is evicted first


@dataclass
class Journal:
    changed: set[str] = field(default_factory=set)
    released: set[str] = field(default_factory=set)  # before any change under the same id
    notes: dict[str, list[BlockNote]] = field(default_factory=dict)  # by lane: blocks that left a table

    def __bool__(self) -> bool:
        return bool(self.changed or self.released or self.notes)

    def note_blocks(self, lane: str, blocks: list[int], digests: list[bytes], step: int) -> None:
        if digests:
            notes = self.notes.setdefault(lane, [])
            notes += (BlockNote(blocks[depth], digest, step, depth) for depth, digest in enumerate(digests))

    def take(self) -> "Journal":
        taken = Journal(self.changed, self.released, self.notes)
        self.changed, self.released, self.notes = set(), set(), {}
        return taken
