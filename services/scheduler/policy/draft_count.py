"""Chooses how many drafts a step proposes: the number that gives the most tokens in a second."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from fourstroke.scheduler.policy.step_cost import StepCost, StepWork
from fourstroke.v1.request_pb2 import Speculation
from fourstroke.v1.worker_pb2 import DescribeResponse

FADING = 0.98  # of the counts, in each step
HOPE = 0.9  # that a position without counts is accepted, if the one before it is
STEPS_BETWEEN_PROBES = 16


class DraftCount:
    def __init__(self, limits: DescribeResponse) -> None:
        self._most = limits.draft_tokens
        self._stated = list(limits.drafts_per_batch_size)
        # By position. `ngram` often has no draft for a row that it is offered, and that row costs nothing.
        self._offered = [0.0] * self._most
        self._verified = [0.0] * self._most
        self._accepted = [0.0] * self._most
        self._steps = 0

    def choose(self, cost: StepCost, streams: int, history: float) -> int:
        """For a batch of `streams`, whose mean length is `history`."""
        if self._stated:
            return self._stated[min(max(streams, 1), len(self._stated)) - 1]
        if not self._most or not cost.known:
            return self._most
        streams = max(streams, 1)
        seconds_per_token = [
            cost.estimate(StepWork(streams * rows, streams * rows * history, drafts)) / tokens
            for drafts, (rows, tokens) in enumerate(self._expectations())
        ]
        best = min(range(self._most, -1, -1), key=seconds_per_token.__getitem__)
        # Only trying the neighbours shows what they cost, and whether drafts have begun to hold again.
        self._steps += 1
        probes, since = divmod(self._steps, STEPS_BETWEEN_PROBES)
        return best if since else min(max(best + (1 if probes % 2 else -1), 0), self._most)

    def learn(self, offered: Iterable[int], results: Iterable[Speculation]) -> None:
        """Takes one step: the rows for drafts that each stream had, and what each lane made of them."""
        for counts in (self._offered, self._verified, self._accepted):
            counts[:] = [count * FADING for count in counts]
        for drafts in offered:
            for position in range(drafts):
                self._offered[position] += 1
        for result in results:
            found = zip_longest(result.draft_tokens_per_pos, result.accepted_tokens_per_pos, fillvalue=0)
            for position, (verified, accepted) in enumerate(found):
                self._verified[position] += verified
                self._accepted[position] += accepted

    def _expectations(self) -> Iterator[tuple[float, float]]:
        """A stream's rows and tokens in a step, with no draft, with one, and so on."""
        rows = tokens = used = held = 1.0
        yield rows, tokens
        for offered, verified, accepted in zip(self._offered, self._verified, self._accepted, strict=True):
            used = (verified + used) / (offered + 1)
            held = (accepted + held * HOPE) / (verified + 1)
            rows, tokens = rows + used, tokens + used * held
            yield rows, tokens
