"""A worker group that computes nothing, and says how long each step would have taken."""

import random
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from fourstroke.scheduler.policy.lane import add_speculation
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.v1.request_pb2 import Speculation
from fourstroke.v1.worker_pb2 import BatchResult, RunResponse
from tests.scheduler.paper import limits, request


@dataclass(frozen=True)
class Machine:
    """Unlike the policy's model, it is not linear: experts and attention both level off."""

    budget: int
    step_seconds: float
    row_seconds: float
    pair_seconds: float
    draft_seconds: float

    def seconds(self, spans, drafts):
        rows = sum(count for _, count in spans)
        experts = 1.5 * self.step_seconds * (1 - 0.97**rows)
        attended = sum(count * min((start + count / 2) / 2048, 1) for start, count in spans)
        pairs = sum(count * (start + count / 2) for start, count in spans)
        computing = self.row_seconds * (rows + attended) / 2 + self.pair_seconds * pairs
        return self.step_seconds + experts + computing + self.draft_seconds * drafts


CPU = Machine(512, 0.010, 4e-3, 8e-8, 2e-3)
EIGHT_GPUS = Machine(8192, 0.010, 9e-5, 1.3e-9, 6e-4)


class TimedStep(NamedTuple):
    seconds: float
    decodes: int
    prefill_rows: int
    proposed: int
    tokens: int


class Simulation:
    def __init__(self, machine, seed=0, pace="auto", lanes=1, **fields):
        self.machine = machine
        self.acceptance = 0.0  # of a draft, if those before it hold
        self.found = 1.0  # the share of steps in which a stream has drafts at all
        self.scheduler = Scheduler(pace)
        self._limits = limits(8192, 256, 512, machine.budget, **fields)
        self._limits.identity.block_overlap = int(self._limits.draft_tokens * machine.draft_seconds > 0)
        self.lanes = [self.scheduler.add_lane(f"group/{pool}", self._limits, 0, []) for pool in range(lanes)]
        self._rng = random.Random(seed)
        self._queue = deque()
        self._slots = [{} for _ in self.lanes]  # each has computed positions, length and drafts
        self._submitted = 0

    def submit(self, length, max_tokens=100_000, **fields):
        self._submitted += 1
        made = request(f"r{self._submitted}", [self._submitted] * length, max_tokens, **fields)
        self.scheduler.submit(made)
        return self.scheduler.sequences[made.id]

    def read(self, length):
        """The steps up to a new prompt's first token."""
        sequence, steps = self.submit(length, 1), []
        while not sequence.finish:
            steps.append(self.step())
        return steps

    def run(self, steps):
        return [self.step() for _ in range(steps)]

    def step(self):
        while len(self._queue) <= self.lanes[0].stages and (batches := self.scheduler.plan(self.lanes)):
            self._queue.append(batches)
        results, parts = zip(*map(self._execute, self._queue.popleft(), self._slots), strict=True)
        seconds = max(part.seconds for part in parts) * self._rng.uniform(0.9, 1.1)
        self.scheduler.absorb(self.lanes, RunResponse(results=results, seconds=seconds))
        return TimedStep(seconds, *(max(column) for column in list(zip(*parts, strict=True))[1:]))

    def _execute(self, batch, slots):
        assert sum(batch.counts) <= self.machine.budget
        for arrival in batch.arrivals:
            slots[arrival.slot] = arrival.computed_tokens, len(arrival.request.prompt) // 4, 0
        proposed = batch.draft_tokens if batch.HasField("draft_tokens") else self._limits.draft_tokens
        result, spans, decodes, prefill_rows = BatchResult(), [], 0, 0
        for slot, count in zip(batch.slots, batch.counts, strict=True):
            start, length, drafts = slots[slot]
            if length - start > 1:
                prefill_rows += count
                end = start + count
            else:
                assert count - 1 <= drafts, "Rows were set aside for drafts that nobody proposed."
                decodes += 1
                if self.found < 1 and self._rng.random() >= self.found:
                    count = 1
                end = start + 1 + self._accept(count - 1, result)
            spans.append((start, count))
            tokens = max(end + 1 - length, 0)
            result.slots.extend([slot] * tokens)
            result.tokens.extend([0] * tokens)
            slots[slot] = end, length + tokens, proposed
        seconds = self.machine.seconds(spans, proposed if result.slots else 0) if spans else 0
        return result, TimedStep(seconds, decodes, prefill_rows, proposed, len(result.tokens))

    def _accept(self, drafts, result):
        accepted = next((held for held in range(drafts) if self._rng.random() >= self.acceptance), drafts)
        if drafts:
            per_pos = {"draft_tokens_per_pos": [1] * drafts, "accepted_tokens_per_pos": [1] * accepted}
            counts = Speculation(drafts=1, draft_tokens=drafts, accepted_tokens=accepted, **per_pos)
            add_speculation(result.speculation, counts)
        return accepted
