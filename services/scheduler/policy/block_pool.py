"""One worker rank's cache blocks. A block is free, held by requests, or idle but worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that a CPU cache's untouched pages stay untouched for as long as possible.
        self.free = list(range(size - 1, -1, -1))
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders = [0] * size
        self.digest_of: list[bytes | None] = [None] * size
        self.block_of: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def match(self, digests: Sequence[bytes]) -> list[int]:
        """The blocks that hold the longest known prefix."""
        blocks = []
        for digest in digests:
            if (block := self.block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Share blocks that `match` found."""
        for block in blocks:
            self.idle.pop(block, None)
            self.holders[block] += 1

    def take(self) -> int:
        """Hold a block to write to, evicting one if none is free."""
        if self.free:
            block = self.free.pop()
        else:
            block, _ = self.idle.popitem(last=False)
            self.forget(block)
        self.holders[block] = 1
        return block

    def index(self, block: int, digest: bytes) -> None:
        """Let `match` find a full block, unless it knows a twin."""
        if self.block_of.setdefault(digest, block) == block:
            self.digest_of[block] = digest

    def forget(self, block: int) -> None:
        """`match` no longer finds this block, which must not be idle."""
        if digest := self.digest_of[block]:
            self.digest_of[block] = None
            del self.block_of[digest]

    def forget_all(self) -> None:
        self.free += self.idle
        self.idle.clear()
        self.block_of.clear()
        self.digest_of = [None] * self.size

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix is of no use without its start, so its end goes first
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if self.digest_of[block] is None:
                self.free.append(block)
            else:
                self.idle[block] = None

    def restore(self, contents: Iterable[tuple[int, bytes]]) -> None:
        """Tell a new pool what its blocks hold, least recently used first."""
        for block, digest in contents:
            if digest not in self.block_of:
                self.index(block, digest)
                self.idle[block] = None
        self.free = [block for block in self.free if block not in self.idle]
