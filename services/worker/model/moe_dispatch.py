"""Experts under data-parallel attention: every DP rank's rows visit the experts of every rank."""

from collections.abc import Callable
from typing import Generic

import torch
from torch.nn import functional

from fourstroke.worker.distributed.group_coordinator import GroupCoordinator, as_tensor, like
from fourstroke.worker.kernels.interface import A, ForwardBatch

MOST_ROWS = 8192  # given to the experts at once, unless one DP rank has more


class DispatchCombineExperts(Generic[A]):
    """Dispatch is an all-gather and combine a reduce-scatter, so no shape depends on the routing."""

    def __init__(
        self, routed: Callable[[A], A], shared: Callable[[A], A] | None, dp_group: GroupCoordinator
    ) -> None:
        self._routed = routed
        self._shared = shared
        self._dp_group = dp_group

    def first_own_row(self, rows: ForwardBatch[A]) -> int:
        """Where this rank's rows start among all that the experts are given."""
        return self._dp_group.rank_in_group * max(len(rows.positions), rows.widest)

    def __call__(self, x: A, rows: ForwardBatch[A]) -> A:
        count, widest = len(x), max(len(x), rows.widest)
        # Padding becomes zeros, which visit no expert. Otherwise it would all crowd onto the same few.
        own = as_tensor(x).masked_fill(as_tensor(rows.positions)[:, None] < 0, 0)
        every = self._dp_group.all_gather(functional.pad(own, (0, 0, 0, widest - count)))
        outputs = [
            as_tensor(self._routed(like(x, chunk.flatten(0, 1))))
            for chunk in every.split(max(MOST_ROWS // widest, 1))
        ]
        whole = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        total = self._dp_group.reduce_scatter(whole.view(every.shape))[:count]
        if self._shared is not None:
            total += as_tensor(self._shared(x))
        return like(x, total)
