"""Keeps DP ranks in step: they share experts, so all take part in each other's passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.kernels.interface import A, ForwardBatch

HostBatch = ForwardBatch[NDArray[np.int32]]
Pass = Callable[[HostBatch], A]

DONE = -1


class Lockstep(Generic[A]):
    """DP ranks run their passes in the same order, but some stop sooner. They agree on the host."""

    def __init__(self, dp_group: GroupCoordinator, block_tables: NDArray[np.int32]) -> None:
        self._dp_group = dp_group
        self._passes: list[Pass[A]] = []
        token, position, slot = (np.array([value], np.int32) for value in (0, -1, 0))
        self._padding = ForwardBatch(token, position, slot, block_tables, spans=(), longest=1)

    def enlist(self, run: Pass[A]) -> Pass[A]:
        """The same pass, which now tells the other DP ranks and learns how many rows they have."""
        if self._dp_group.world_size == 1:
            return run
        number = len(self._passes)
        self._passes.append(run)
        return lambda rows: run(replace(rows, widest=self._agree(number, len(rows.tokens))[1]))

    def finish(self) -> None:
        """Serve the other DP ranks' rows until they too have ended the step."""
        while self._dp_group.world_size > 1:
            number, widest = self._agree(DONE, 0)
            if number == DONE:
                return
            self._passes[number](replace(self._padding, widest=widest))

    def _agree(self, number: int, rows: int) -> tuple[int, int]:
        numbers, counts = zip(*self._dp_group.compare(number, rows), strict=True)
        assert len(set(numbers) - {DONE}) <= 1, "The DP ranks are out of step."
        return max(numbers), max(counts)
