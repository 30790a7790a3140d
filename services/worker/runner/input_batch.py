"""The persistent batch: each running request keeps a slot, and a step names only what changed."""

import hashlib
import struct
from array import array

import numpy as np
from numpy.typing import NDArray

from fourstroke.v1.request_pb2 import Sampling
from fourstroke.v1.worker_pb2 import Batch
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.kernels.interface import SAMPLING_WORDS, Span, pack_sampling
from fourstroke.worker.runner.request_state import RequestState
from fourstroke.worker.runner.step_plan import Draw, StepPlan


class InputBatch:
    def __init__(self, limits: StepLimits, context: int, block_tokens: int, runs_ahead: bool) -> None:
        """If it `runs_ahead`, a step is planned before the last one's tokens have reached the host."""
        self.requests: dict[int, RequestState] = {}
        self.block_tables = np.zeros((limits.requests, -(-context // block_tokens)), np.int32)
        self.runs_ahead = runs_ahead
        self._context = context
        self._most_drafts = limits.speculation.drafts if limits.speculation else 0
        self._settings = np.zeros((limits.requests, SAMPLING_WORDS), np.int32)
        self._limits = np.zeros(limits.requests, np.int32)
        # Only the device knows how many drafts the last step accepted, and so where a request stands.
        self.device_counts = runs_ahead and self._most_drafts > 0

    def update(self, batch: Batch) -> list[tuple[int, range]]:
        """Returns the entries of `block_tables` that were written: a slot, and columns."""
        written = []
        for slot in batch.vacated_slots:
            del self.requests[slot]
        for arrival in batch.arrivals:
            request = self.requests[arrival.slot] = RequestState(arrival, self._context)
            self._settings[arrival.slot] = _sampling_words(arrival.request.sampling)
            self._limits[arrival.slot] = request.limit
            self.block_tables[arrival.slot, : len(arrival.blocks)] = arrival.blocks
            written.append((arrival.slot, range(len(arrival.blocks))))
        for slot, block in zip(batch.growing_slots, batch.new_blocks, strict=True):
            request = self.requests[slot]
            self.block_tables[slot, request.blocks] = block
            written.append((slot, range(request.blocks, request.blocks + 1)))
            request.blocks += 1
        return written

    def plan(self, batch: Batch) -> StepPlan:
        """Lay out the batch's rows, and count them as computed. All ranks come to the same plan."""
        wanted = batch.draft_tokens if batch.HasField("draft_tokens") else self._most_drafts
        plan = StepPlan(drafts=min(wanted, self._most_drafts))
        for slot, count in zip(batch.slots, batch.counts, strict=True):
            request = self.requests[slot]
            sampled_rows = (self._add_decode if request.decoding else self._add_prefill)(plan, slot, count)
            if sampled_rows:
                first, end = len(plan.sample_rows), len(plan.tokens)
                plan.draws.append(Draw(request, slot, first, sampled_rows))
                plan.sample_rows += range(end - sampled_rows, end)
                plan.next_tokens.extend(range(-1 - first, -1 - first - sampled_rows, -1))
                request.decoding, request.proposed = True, plan.drafts
        return plan

    def pack(self, plan: StepPlan, width: int) -> NDArray[np.int32]:
        return plan.pack(width, self._settings, self._limits if self.device_counts else None)

    def _add_prefill(self, plan: StepPlan, slot: int, count: int) -> int:
        """Returns how many of its last rows sample, as `_add_decode` does."""
        request = self.requests[slot]
        first = request.computed
        end = request.computed = min(first + count, len(request.tokens))
        plan.spans.append(Span(len(plan.tokens), end - first, first, slot))
        plan.tokens += request.tokens[first:end]
        plan.next_tokens += request.tokens[first + 1 : end + 1]
        if end == len(request.tokens) and not request.request.max_tokens:
            plan.next_tokens.append(0)  # nothing will follow
        return len(plan.tokens) - len(plan.next_tokens)

    def _add_decode(self, plan: StepPlan, slot: int, count: int) -> int:
        request, row = self.requests[slot], len(plan.tokens)
        count = min(count, 1 + (request.proposed if self.runs_ahead else len(request.drafts)))
        if self.device_counts:  # these positions are only a bound, so each row is a span of its own
            bound = min(request.computed + count - 1, request.limit)
            plan.spans += [Span(row + offset, 1, bound, slot) for offset in range(count)]
        elif (count := min(count, request.limit + 1 - request.computed)) > 0:
            plan.spans.append(Span(row, count, request.computed, slot))
        else:  # drafts brought it to its end sooner than the scheduler planned for
            return 0
        known = (
            range(-1, -1 - count, -1)
            if self.runs_ahead
            else [request.tokens[-1], *request.drafts[: count - 1]]
        )
        plan.tokens += array("i", known)
        request.computed += count
        return count


def _sampling_words(sampling: Sampling) -> NDArray[np.int32]:
    keys = hashlib.blake2b(struct.pack("<QI", sampling.seed, sampling.choice), digest_size=8).digest()
    top_k = min(sampling.top_k, 2**31 - 1)
    return pack_sampling(
        sampling.temperature, top_k, sampling.top_p, sampling.min_p, struct.unpack("<2I", keys)
    )
