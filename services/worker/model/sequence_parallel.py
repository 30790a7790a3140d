"""Sequence parallelism: in a large step, each tensor-parallel rank keeps only its own run of the rows.

Every rank holds the whole cache, so otherwise each would repeat the norms, the down projections and the
indexer for all rows. Runs are contiguous: no collective needs a reordering copy, and after a long history
their costs hardly differ.
"""

from dataclasses import replace
from typing import Generic

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.distributed.group_coordinator import GroupCoordinator, as_tensor, like
from fourstroke.worker.kernels.interface import A, AbsorbingAttention, ForwardBatch, Span

# Times top_k. Within this, attention over expanded keys is cheaper, and it is split by heads.
LEAST_EXCHANGED_HISTORY = 4


class RowSplit(Generic[A]):
    def __init__(self, group: GroupCoordinator, rows: ForwardBatch[A], exchanges: bool) -> None:
        """If it `exchanges`, a rank attends for its own rows with all heads, and keeps only their top-k."""
        self.exchanges = exchanges
        self._group = group
        self._count = len(rows.positions)
        self._each = -(-self._count // group.world_size)
        self._first = first = group.rank_in_group * self._each
        spans = []
        for span in rows.spans:
            start, end = max(span.first_row, first), min(span.first_row + span.rows, first + self._each)
            if start < end:
                spans.append(
                    Span(start - first, end - start, span.first_position + start - span.first_row, span.slot)
                )
        self.rows = replace(
            rows,
            tokens=self.own(rows.tokens),
            positions=self.own(rows.positions, padding=-1),
            slots=self.own(rows.slots),
            spans=spans,
        )

    def own(self, x: A, padding: int = 0) -> A:
        """A copy of this rank's rows. A view could be unaligned, and Triton would compile again for it."""
        own = as_tensor(x)[self._first : self._first + self._each]
        return like(x, _padded(own, self._each, padding) if len(own) < self._each else own.clone())

    def all_gather(self, x: A) -> A:
        return like(x, self._group.all_gather(as_tensor(x)).flatten(0, 1)[: self._count])

    def all_topk_indices(self, topk_indices: A | None) -> A | None:
        return self.all_gather(topk_indices) if self.exchanges and topk_indices is not None else topk_indices

    def all_gather_together(self, dtype: torch.dtype, *arrays: A) -> list[A]:
        """Several arrays in one collective. Those that a `split_linear` left in parts are summed first."""
        own = [each.sum(dim=1).to(dtype) if each.ndim == 3 else each for each in map(as_tensor, arrays)]
        every = self.all_gather(like(arrays[0], torch.cat(own, dim=1) if len(own) > 1 else own[0]))
        columns = as_tensor(every).split([each.shape[1] for each in own], dim=1)
        return [like(every, each.contiguous()) for each in columns]

    def reduce_scatter(self, x: A) -> A:
        return like(x, self._group.reduce_scatter(self._by_rank(as_tensor(x))))

    def attend(
        self, attention: AbsorbingAttention[A], queries: A, topk_indices: A | None, cos_sin: A, cache: A
    ) -> A:
        """From this rank's heads of all rows, by way of all heads of its own rows."""
        group = self._group
        absorbed = group.all_to_all(self._by_rank(attention.absorb(queries))).transpose(0, 1).flatten(1, 2)
        mixed = attention.mix(absorbed, topk_indices, self.own(cos_sin), cache, self.rows)
        mixed = group.all_to_all(mixed.unflatten(1, (group.world_size, -1)).transpose(0, 1))
        return attention.project(mixed.flatten(0, 1)[: self._count])

    def _by_rank(self, x: Tensor) -> Tensor:
        total = self._each * self._group.world_size
        return (_padded(x, total, 0) if len(x) < total else x).reshape(-1, self._each, *x.shape[1:])


def _padded(x: Tensor, rows: int, value: int) -> Tensor:
    return functional.pad(x, [0, 0] * (x.ndim - 1) + [0, rows - len(x)], value=value)
