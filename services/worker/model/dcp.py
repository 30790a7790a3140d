"""Decode context parallelism: of n ranks, rank r caches the positions p with p % n == r, at place p // n.

So a logical block of n times --block-size tokens has one page on each rank, under the same number. The
kernels see only a rank's own places, as if they were a shorter history; top-k indices are places too.
"""

from dataclasses import replace
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from fourstroke.worker.distributed.group_coordinator import GroupCoordinator, as_tensor, like
from fourstroke.worker.kernels.interface import A, Attention, ForwardBatch, Indexer

NO_CANDIDATE = -(2**63)
CANDIDATE_BYTES = 16  # its key, and what selecting needs beside it


class DcpView(NamedTuple, Generic[A]):
    written: ForwardBatch[A]  # a row that another rank caches is padding
    seen: ForwardBatch[A]  # each row stands at the last place that it sees


class DcpTranslator(Generic[A]):
    """Translates a step's rows, once for all layers."""

    def __init__(self, group: GroupCoordinator) -> None:
        self.group = group
        self._last: tuple[ForwardBatch[A], DcpView[A]] | None = None

    def view(self, rows: ForwardBatch[A]) -> DcpView[A]:
        if self._last is None or self._last[0] is not rows:
            self._last = rows, self._translate(rows)
        return self._last[1]

    def seen(self, rows: ForwardBatch[A], topk_indices: A | None) -> ForwardBatch[A]:
        """For attention, in which a row reads as many top-k indices as its position implies."""
        seen = self.view(rows).seen
        if topk_indices is None:
            return seen
        if seen.memo.get("topk_indices") is not topk_indices:
            last = (as_tensor(topk_indices) >= 0).sum(dim=1, dtype=torch.int32) - 1
            positions = like(topk_indices, torch.minimum(last, as_tensor(seen.positions)))
            seen.memo.update(
                {"topk_indices": topk_indices, "reading them": replace(seen, positions=positions)}
            )
        reading: ForwardBatch[A] = seen.memo["reading them"]
        return reading

    def _translate(self, rows: ForwardBatch[A]) -> DcpView[A]:
        offsets = as_tensor(rows.positions) - self.group.rank_in_group
        places = offsets.div(self.group.world_size, rounding_mode="floor")
        spans = [  # only their rows and their ends mean anything
            span._replace(first_position=self._length(span.first_position + span.rows) - span.rows)
            for span in rows.spans
        ]
        longest = -(-rows.longest // self.group.world_size)
        seen = replace(rows, positions=like(rows.positions, places), spans=spans, longest=longest)
        written = places.masked_fill(offsets % self.group.world_size != 0, -1)
        return DcpView(replace(seen, positions=like(rows.positions, written)), seen)

    def _length(self, tokens: int) -> int:
        return max(-(-(tokens - self.group.rank_in_group) // self.group.world_size), 1)


class DcpIndexer(Generic[A]):
    """Whatever is among the best K of all is among the best K of its own rank, so the result is exact."""

    def __init__(self, own: Indexer[A], dcp: DcpTranslator[A], budget: int) -> None:
        self._own = own
        self._dcp = dcp
        self._budget = budget

    def select(self, queries: A, weights: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
        """Gives this rank's part of each row's top-k indices: places, ascending, then -1."""
        group = self._dcp.group
        candidates, scores = self._own.local_topk(queries, weights, cos_sin, cache, self._dcp.view(rows).seen)
        places = as_tensor(candidates)
        at_once = max(self._budget // (CANDIDATE_BYTES * group.world_size * places.shape[1]), 1)
        for first in range(0, len(places), at_once):
            chunk = slice(first, first + at_once)
            places[chunk] = keep_winners(places[chunk], scores[chunk], group)
        return candidates


def keep_winners(places: Tensor, scores: Tensor, group: GroupCoordinator) -> Tensor:
    """Keeps those of this rank's candidates [rows, top_k] that are in the whole group's top-k."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero makes -0 tie with 0
    order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    # The position is the key's lower half, so keys are distinct and the later of two equal scores wins.
    keys = (order.long() << 32) | (places * group.world_size + group.rank_in_group).long()
    keys.masked_fill_(places < 0, NO_CANDIDATE)
    every = torch.cat(group.all_gather(keys).unbind(), dim=1)
    floor = every.topk(places.shape[1], dim=1, sorted=False).values.amin(dim=1, keepdim=True)
    lost = torch.iinfo(places.dtype).max
    kept = places.masked_fill((keys < floor) | (places < 0), lost).sort(dim=1).values
    return kept.masked_fill_(kept == lost, -1)


class DcpAttention(Generic[A]):
    """Each rank attends over its places with the whole group's heads, and gets the sum for its own heads."""

    def __init__(self, own: Attention[A], dcp: DcpTranslator[A]) -> None:
        self._own = own
        self._dcp = dcp

    def attend(self, queries: A, topk_indices: A | None, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
        group, seen = self._dcp.group, self._dcp.seen(rows, topk_indices)
        all_queries = like(queries, group.all_gather(as_tensor(queries)).transpose(0, 1).flatten(1))
        values, log_sums = self._own.attend_part(all_queries, topk_indices, cos_sin, cache, seen)

        # One collective takes each head's values to its rank, with their log-sum-exp as further columns.
        by_head = as_tensor(values).view(*log_sums.shape, -1)
        width, packed = by_head.shape[2], torch.cat([by_head, log_sums[..., None].view(by_head.dtype)], dim=2)
        parts = group.all_to_all(packed.unflatten(1, (group.world_size, -1)).transpose(0, 1))
        log_sums = parts[..., width:].contiguous().view(torch.float32)
        weighed = (parts[..., :width] * log_sums.softmax(dim=0)).masked_fill_(log_sums == -torch.inf, 0)
        return like(queries, weighed.sum(dim=0).flatten(1).to(by_head.dtype))
