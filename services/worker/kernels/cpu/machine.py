"""What all CPU operators share: the arithmetic, the threads, and memory for weights and scratch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.worker.config.formats import round_up
from fourstroke.worker.kernels.cpu.pool import Pool
from fourstroke.worker.kernels.cpu.target import HAS_BF16_DOT, PREFERS_INTEGERS

Array = NDArray[Any]

FLOAT = np.dtype(np.float32)  # NumPy allocates faster from a dtype than from a class
CACHE_LINE = 64
ARENA_BYTES = 256 << 20


def aligned_bytes(size: int) -> Array:
    """Untouched, so a page costs nothing until it is written."""
    room = np.empty(size + CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % CACHE_LINE :][:size]


def as_vector(tensor: Tensor) -> Array:
    return tensor.float().numpy().copy()


class Machine:
    def __init__(self, pool: Pool, exact: bool) -> None:
        self.pool, self.threads = pool, pool.size
        self.exact = exact  # weights that BF16 cannot hold stay float32
        self.paired = HAS_BF16_DOT and not exact  # products round their operands to BF16 pairs
        self.integer = PREFERS_INTEGERS and not exact  # or, where they can, to 16-bit integers
        self.weight_bytes = 0
        self._arena, self._scratch = aligned_bytes(0), np.zeros(0, np.uint32)
        self._arenas: list[Array] = []  # matrices hold bare addresses

    def room(self, words: int) -> Array:
        """Where the next weights go. Neighbours share one allocation, and so huge pages."""
        if 4 * words > len(self._arena):
            self._arena = aligned_bytes(max(4 * words, ARENA_BYTES))
            self._arenas.append(self._arena)
        return self._arena[: 4 * words].view(np.uint32)

    def keep(self, words: int) -> None:
        """The first words of `room` are taken for good."""
        self.weight_bytes += 4 * words
        self._arena = self._arena[round_up(4 * words, CACHE_LINE) :]

    def run(self, kernel: Callable[..., int], *arguments: Any) -> None:
        """Calls a kernel whose last parameters are scratch and the number of threads.

        It returns zero; or, having done nothing, the words of scratch that it needs.
        """
        while words := self.pool.run(kernel, *arguments, self._scratch, self.threads):
            self.scratch(words)

    def run_uneven(self, kernel: Callable[..., int], *arguments: Any) -> None:
        """Does what `run` does, for a kernel whose threads may idle, which says nothing about the machine."""
        while words := kernel(*arguments, self._scratch, self.threads):
            self.scratch(words)

    def scratch(self, words: int) -> Array:
        """Lends at least this many words, for the length of one kernel call."""
        if words > len(self._scratch):
            self._scratch = aligned_bytes(4 * words).view(np.uint32)
        return self._scratch
