"""Decode context parallelism: of n ranks, rank r caches the positions p with p % n == r, at place p // n.

So a logical block of n times --block-size tokens has one page on each rank, under the same number. The
kernels see only a rank's own places, as if they were a shorter history, and picks are places too.
"""

from dataclasses import replace
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from fourstroke.worker.distributed.group_coordinator import Team, as_tensor, like
from fourstroke.worker.kernels.interface import A, Attention, Indexer, Rows

NO_CANDIDATE = -(2**63)
CANDIDATE_BYTES = 16  # its key, and what selecting needs beside it


class View(NamedTuple, Generic[A]):
    written: Rows[A]  # a row that another rank caches is padding
    seen: Rows[A]  # each row stands at the last place that it sees


class Stripe(Generic[A]):
    """Translates a step's rows, once for all layers."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._last: tuple[Rows[A], View[A]] | None = None

    def view(self, rows: Rows[A]) -> View[A]:
        if self._last is None or self._last[0] is not rows:
            self._last = rows, self._translate(rows)
        return self._last[1]

    def _translate(self, rows: Rows[A]) -> View[A]:
        offsets = as_tensor(rows.positions) - self.team.rank
        places = offsets.div(self.team.size, rounding_mode="floor")
        spans = [  # only their rows and their ends mean anything
            span._replace(first_position=self._length(span.first_position + span.rows) - span.rows)
            for span in rows.spans
        ]
        longest = -(-rows.longest // self.team.size)
        seen = replace(rows, positions=like(rows.positions, places), spans=spans, longest=longest)
        written = places.masked_fill(offsets % self.team.size != 0, -1)
        return View(replace(seen, positions=like(rows.positions, written)), seen)

    def _length(self, tokens: int) -> int:
        return max(-(-(tokens - self.team.rank) // self.team.size), 1)


class StripedIndexer(Generic[A]):
    """Whatever is among the best K of all is among the best K of its own rank, so the result is exact."""

    def __init__(self, own: Indexer[A], stripe: Stripe[A], budget: int) -> None:
        self._own = own
        self._stripe = stripe
        self._budget = budget

    def select(self, queries: A, weights: A, turns: A, cache: A, rows: Rows[A]) -> A:
        """This rank's part of each row's picks: places, ascending, then -1."""
        team = self._stripe.team
        nominees, scores = self._own.nominate(queries, weights, turns, cache, self._stripe.view(rows).seen)
        places = as_tensor(nominees)
        at_once = max(self._budget // (CANDIDATE_BYTES * team.size * places.shape[1]), 1)
        for first in range(0, len(places), at_once):
            chunk = slice(first, first + at_once)
            places[chunk] = keep_winners(places[chunk], scores[chunk], team)
        return nominees


def keep_winners(places: Tensor, scores: Tensor, team: Team) -> Tensor:
    """Of this rank's nominees [rows, top_k], those among the best top_k of the whole team."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero makes -0 tie with 0
    order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    # The position is the key's lower half, so keys are distinct and the later of two equal scores wins.
    keys = (order.long() << 32) | (places * team.size + team.rank).long()
    keys.masked_fill_(places < 0, NO_CANDIDATE)
    every = torch.cat(team.gather(keys).unbind(), dim=1)
    floor = every.topk(places.shape[1], dim=1, sorted=False).values.amin(dim=1, keepdim=True)
    lost = torch.iinfo(places.dtype).max
    kept = places.masked_fill((keys < floor) | (places < 0), lost).sort(dim=1).values
    return kept.masked_fill_(kept == lost, -1)


class StripedAttention(Generic[A]):
    """Each rank attends over its stripe with the whole team's heads, and gets the sum for its own heads."""

    def __init__(self, own: Attention[A], stripe: Stripe[A]) -> None:
        self._own = own
        self._stripe = stripe

    def attend(self, queries: A, picks: A | None, turns: A, cache: A, rows: Rows[A]) -> A:
        team, seen = self._stripe.team, self._stripe.view(rows).seen
        if picks is not None:  # a row reads as many picks as its position implies
            last = (as_tensor(picks) >= 0).sum(dim=1, dtype=torch.int32) - 1
            seen = replace(seen, positions=like(picks, torch.minimum(last, as_tensor(seen.positions))))
        all_queries = like(queries, torch.cat(team.gather(as_tensor(queries)).unbind(), dim=1))
        values, log_sums = self._own.attend_part(all_queries, picks, turns, cache, seen)

        shares = (log_sums - team.gather(log_sums).logsumexp(dim=0)).exp()
        by_head = as_tensor(values).view(*log_sums.shape, -1)
        by_head.mul_(shares[..., None]).masked_fill_(log_sums[..., None] == -torch.inf, 0)
        return like(queries, team.scatter_sum(by_head.view(len(by_head), team.size, -1).transpose(0, 1)))
