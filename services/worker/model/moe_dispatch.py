"""Experts under data-parallel attention: every DP rank's rows visit the experts of every rank."""

from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.distributed.group_coordinator import GroupCoordinator, as_tensor, like
from fourstroke.worker.kernels.interface import A, ForwardBatch

MOST_ROWS = 8192  # given to the experts at once


class DispatchCombineExperts(Generic[A]):
    """No shape depends on the routing. Padding becomes zeros, which visit no expert."""

    def __init__(
        self, routed: Callable[[A], A], shared: Callable[[A], A] | None, dp_group: GroupCoordinator
    ) -> None:
        self._routed = routed
        self._shared = shared
        self._dp_group = dp_group

    def first_own_row(self, rows: ForwardBatch[A]) -> int:
        """Where this rank's rows start among all that the experts are given."""
        if rows.dp_rows:
            return sum(rows.dp_rows[: self._dp_group.rank_in_group])
        return self._dp_group.rank_in_group * max(len(rows.positions), rows.widest)

    def __call__(self, x: A, rows: ForwardBatch[A]) -> A:
        own = as_tensor(x).masked_fill(as_tensor(rows.positions)[:, None] < 0, 0)
        total = self._uneven(x, own, rows) if rows.dp_rows else self._even(x, own, rows.widest)
        if self._shared is not None:
            total += as_tensor(self._shared(x))
        return like(x, total)

    def _even(self, x: A, own: Tensor, widest: int) -> Tensor:
        """Dispatch is an all-gather, and combine a reduce-scatter."""
        if widest > len(own):
            own = functional.pad(own, (0, 0, 0, widest - len(own)))
        every = self._dp_group.all_gather(own)
        return self._dp_group.reduce_scatter(self._run(x, every.flatten(0, 1)).view(every.shape))[: len(x)]

    def _uneven(self, x: A, own: Tensor, rows: ForwardBatch[A]) -> Tensor:
        """The ranks' rows lie end to end. Both collectives are all-reduces, which take any shares."""
        before, all_reduce = self.first_own_row(rows), self._dp_group.all_reduce
        every = all_reduce(functional.pad(own, (0, 0, before, sum(rows.dp_rows) - before - len(own))))
        return all_reduce(self._run(x, every))[before : before + len(own)].clone()

    def _run(self, x: A, every: Tensor) -> Tensor:
        outputs = [
            as_tensor(self._routed(like(x, chunk)))
            for chunk in every.tensor_split(-(-len(every) // MOST_ROWS))
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
