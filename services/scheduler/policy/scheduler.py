"""All scheduling state and policy. It does no I/O, and notes each change in its journal."""

from collections.abc import Iterable
from itertools import count

from fourstroke.scheduler.policy.admission import WaitingQueue
from fourstroke.scheduler.policy.culprits import Culprits
from fourstroke.scheduler.policy.host_tier import HostTier
from fourstroke.scheduler.policy.journal import BlockNote, Journal
from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.pace import Pace
from fourstroke.scheduler.policy.planner import StepPlanner, find_suspect, plan_trial
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.policy.shares import Shares
from fourstroke.scheduler.policy.tenants import Tenants
from fourstroke.v1.request_pb2 import FINISH_ABORTED, Request
from fourstroke.v1.worker_pb2 import Batch, DescribeResponse, RunResponse


class Scheduler:
    def __init__(self, pace: Pace = "auto") -> None:
        self.sequences: dict[str, Sequence] = {}  # until released, also when finished
        self.tenants = Tenants()
        self.unclaimed: set[str] = set()  # read from Redis; their gateways may have seen more of them
        self.waiting = WaitingQueue(self.tenants)
        self.paused: set[str] = set()
        self.cache_resets = 0
        self.lanes: dict[str, Lane] = {}
        self.journal = Journal()
        self.culprits = Culprits()
        self._weights = ""  # the digest of those that all lanes have
        self._parked: set[Sequence] = set()  # paused, and in no lane or queue
        self._numbers = count()
        self._pace = pace
        self._planners: dict[Lane, StepPlanner] = {}  # by each group's first lane

    def recover(self, sequence: Sequence) -> None:
        self.unclaimed.add(self._add(sequence).id)

    def submit(self, request: Request, output: bytes = b"", weights: str = "") -> None:
        self.enqueue(Sequence(request), output, weights)

    def enqueue(self, arrival: Sequence, output: bytes = b"", weights: str = "") -> None:
        """Queue a request, or go on with a known one. Its client has been sent `output`, by `weights`."""
        sequence = self.sequences.get(arrival.id)
        if sequence is not None and arrival.id not in self.unclaimed:
            return  # this scheduler produced whatever was delivered
        self.unclaimed.discard(arrival.id)
        sequence = sequence or self._add(arrival)
        sequence.catch_up(output, weights)
        if self.lanes:
            sequence.adopt_weights(self._weights)
        self._requeue(sequence)

    def release(self, request_id: str) -> None:
        """Abort a request if it still runs, and forget it."""
        self.paused.discard(request_id)
        if (sequence := self.sequences.pop(request_id, None)) is None:
            return
        self.tenants.remove(sequence)
        self._parked.discard(sequence)
        self.unclaimed.discard(request_id)
        self.journal.released.add(request_id)
        sequence.finish = sequence.finish or FINISH_ABORTED
        self.waiting.discard(sequence)
        if sequence.allocation:
            self.lanes[sequence.allocation.lane].dismiss(sequence)

    def pause(self, request_id: str) -> None:
        """It gives up its slot and blocks, and finds the full ones in the prefix cache when it resumes."""
        self.paused.add(request_id)
        if (sequence := self.sequences.get(request_id)) is None:
            return
        if sequence.allocation:
            sequence.stood_aside = True
            self.lanes[sequence.allocation.lane].dismiss(sequence)
        elif self.waiting.discard(sequence):
            self._parked.add(sequence)

    def resume(self, request_id: str) -> None:
        self.paused.discard(request_id)
        if (sequence := self.sequences.get(request_id)) and sequence in self._parked:
            self._parked.remove(sequence)
            self._requeue(sequence)

    def reset_cache(self) -> None:
        """No request that is admitted from now on finds a block that was computed before."""
        self.cache_resets += 1
        self.journal.forget_caches()
        for lane in self.lanes.values():
            lane.reset_cache()

    def add_lane(
        self,
        name: str,
        limits: DescribeResponse,
        step: int,
        notes: Iterable[BlockNote],
        tier: HostTier | None = None,
    ) -> Lane:
        """`notes` say what the blocks hold once `step` has run."""
        if not self.lanes:
            self._adopt_weights(limits.identity.weights)
        lane = self.lanes[name] = Lane(name, limits, self.journal, self._requeue, self._last_in_order, tier)
        lane.last_step = step
        by_age = sorted(notes, key=lambda note: (note.step, -note.depth))
        lane.pool.restore((note.block, note.digest) for note in by_age)
        return lane

    def lose_lane(self, lane: Lane) -> None:
        del self.lanes[lane.name]
        self._planners.pop(lane, None)
        for culprit in lane.abandon():
            self._convict(culprit)

    def admit(self) -> None:
        for sequence in self.waiting.admit(self.lanes.values()):
            sequence.run_out_of_context()
            self.journal.changed.add(sequence.id)

    def plan(self, lanes: list[Lane], trials: bool = True) -> list[Batch] | None:
        """One worker group's next step, or None if it has nothing to do. Suspects wait for `trials`."""
        self.admit()
        suspects = [(lane, suspect) for lane in lanes if trials and (suspect := find_suspect(lane))]
        if any(step.trial for lane in lanes for step in lane.in_flight):
            return None
        if not suspects:
            self._planner(lanes).plan()
        elif not lanes[0].in_flight:
            lane, suspect = suspects[0]
            plan_trial(lane, *suspect)
        return [lane.launch() for lane in lanes] if any(lane.has_work for lane in lanes) else None

    def absorb(self, lanes: list[Lane], response: RunResponse) -> None:
        """A worker group's oldest step in flight has come back, or one of its transfers has ended."""
        if response.HasField("transfer"):
            lanes[response.transfer.pool].absorb_transfer(response.transfer)
            return
        self._planner(lanes).learn(response)
        if self.tenants.several and self.waiting.lines:
            seconds = response.seconds * len(lanes) / len(self.lanes)  # the groups step side by side
            Shares(self.tenants, self.lanes.values()).charge(seconds, self.waiting.lines)
        else:
            self.tenants.leads.clear()
        for lane, result in zip(lanes, response.results, strict=True):
            lane.absorb(response.step, result)

    def _planner(self, lanes: list[Lane]) -> StepPlanner:
        if lanes[0] not in self._planners:
            self._planners[lanes[0]] = StepPlanner(lanes, self._pace, self.tenants)
        return self._planners[lanes[0]]

    def _last_in_order(self, lane: Lane) -> Sequence:
        if self.tenants.several:
            return Shares(self.tenants, self.lanes.values()).last_in_order(lane)
        return lane.running[-1]

    def _adopt_weights(self, weights: str) -> None:
        self._weights = weights
        for sequence in self.sequences.values():
            sequence.adopt_weights(weights)
            self._drop_if_finished(sequence)

    def _convict(self, culprit: Sequence) -> None:
        """Its other choices, and retries that are queued already, would each crash workers anew."""
        self.culprits.remember(culprit.request)
        prompt = culprit.prompt
        for twin in [each for each in self.waiting.sequences if not each.generated]:
            if twin.prompt == prompt and self.culprits.seconds_left(twin.request):
                twin.fail(culprit.error)
                self._drop_if_finished(twin)

    def _drop_if_finished(self, sequence: Sequence) -> None:
        if sequence.finish:
            self.waiting.discard(sequence)
            self.journal.changed.add(sequence.id)

    def _add(self, sequence: Sequence) -> Sequence:
        sequence.priority_key = sequence.priority_key[0], next(self._numbers)
        self.tenants.add(sequence)
        self.sequences[sequence.id] = sequence
        self.journal.changed.add(sequence.id)
        return sequence

    def _requeue(self, sequence: Sequence) -> None:
        if self.sequences.get(sequence.id) is sequence:
            self.journal.changed.add(sequence.id)
            if sequence.id in self.paused:
                self._parked.add(sequence)
            elif not sequence.finish:
                self.waiting.add(sequence)
