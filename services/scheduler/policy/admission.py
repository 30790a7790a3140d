"""The waiting queue decides who is admitted next, and in which lane."""

from bisect import bisect_left, insort
from collections.abc import Collection
from functools import partial
from math import inf

from fourstroke.scheduler.policy.eviction import ROUNDING, plan_eviction
from fourstroke.scheduler.policy.lane import BY_PRIORITY, Lane
from fourstroke.scheduler.policy.placement import least_context, make_offer, offer_cost
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.policy.shares import Shares
from fourstroke.scheduler.policy.tenants import Tenants

WINDOW = 16  # how many that do not fit are looked past, so that the line's length costs nothing
MAX_OVERTAKEN = 32  # after that, its tenant's others wait until the one that was overtaken fits
RETRY_SECONDS = 0.1  # leads change with time alone
ROUND_BYTES = 4 << 20  # of requests that are hashed or admitted before other work gets its turn


class WaitingQueue:
    def __init__(self, tenants: Tenants) -> None:
        self.lines: dict[str, list[Sequence]] = {}  # by tenant, each by priority key; none is empty
        self._tenants = tenants
        self._tried: object = None  # the state of the lanes when nobody could be admitted

    def __len__(self) -> int:
        return sum(map(len, self.lines.values()))

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for line in self.lines.values() for sequence in line]

    def add(self, sequence: Sequence) -> None:
        line = self.lines.setdefault(sequence.tenant, [])
        insort(line, sequence, key=BY_PRIORITY)
        if len(line) <= WINDOW or sequence.priority_key <= line[WINDOW].priority_key:
            self._tried = None

    def discard(self, sequence: Sequence) -> bool:
        """Whether it was waiting, here or for a running request's blocks."""
        if sequence.leader:
            del sequence.leader.followers[sequence]
            sequence.leader = None
            return True
        line = self.lines.get(sequence.tenant, [])
        place = bisect_left(line, sequence.priority_key, key=BY_PRIORITY)
        if line[place : place + 1] != [sequence]:
            return False
        del line[place]
        if not line:
            del self.lines[sequence.tenant]
        self._tried = None
        return True

    def admit(self, lanes: Collection[Lane]) -> list[Sequence]:
        """Admit whoever fits. Returns, and drops, those that are too long for every lane."""
        if not self.lines or not lanes:
            return []
        state = [(lane, lane.vacancies) for lane in lanes], self._tenants.contested_seconds // RETRY_SECONDS
        if state == self._tried:
            return []
        admission = _Round(self, self._tenants, lanes)
        self._tried = state if admission.run() else None
        return admission.too_long


class _Round:
    """One pass over the tenants' lines. The tenant with the lowest standing always goes next."""

    def __init__(self, queue: WaitingQueue, tenants: Tenants, lanes: Collection[Lane]) -> None:
        self.too_long: list[Sequence] = []
        self._queue = queue
        self._tenants = tenants
        self._lanes = lanes
        self._longest = max(lane.max_model_len for lane in lanes)
        self._shares = Shares(tenants, lanes) if tenants.several else None
        self._passed = dict.fromkeys(queue.lines, 0)  # of the tenants that are still in the round
        self._bar = inf  # from this standing on, tenants leave the room to one whose request does not fit
        self._evicted_for: set[Sequence] = set()
        self._admitted: set[Sequence] = set()  # none is evicted in this round, so that some step runs
        self._bytes = 0

    def run(self) -> bool:
        """False if it broke off, having done enough for now."""
        while (tenant := self._next_tenant()) is not None:
            if self._bytes >= ROUND_BYTES:
                return False
            line, passed = self._queue.lines.get(tenant, []), self._passed[tenant]
            has_slot = any(lane.free_slots for lane in self._lanes)
            may_evict = self._shares is not None and not passed
            if passed >= min(len(line), WINDOW) or not (has_slot or may_evict) or not self._try(line, passed):
                del self._passed[tenant]
        return True

    def _next_tenant(self) -> str | None:
        if self._shares is None or not self._passed:
            return next(iter(self._passed), None)
        tenant = min(self._passed, key=self._shares.standing)
        return tenant if self._shares.standing(tenant) < self._bar else None

    def _try(self, line: list[Sequence], place: int) -> bool:
        """Whether the rest of this line may be tried."""
        sequence, lanes = line[place], self._lanes
        if least_context(sequence) > self._longest:
            self._queue.discard(sequence)
            self.too_long.append(sequence)
            return True
        self._bytes += 0 if sequence.hashed else 4 * len(sequence.tokens)
        if self._follow_a_leader(sequence):
            return True
        if offers := [offer for lane in lanes if (offer := make_offer(sequence, lane))]:
            cost = partial(offer_cost, sequence, self._tenants)
            lane, known, offloaded = min(offers, key=cost) if len(offers) > 1 else offers[0]
            available = lane.pool.available
            self._queue.discard(sequence)
            lane.admit(sequence, known, offloaded)
            self._admitted.add(sequence)
            self._bytes += sequence.size
            if self._shares:
                self._shares.add(sequence.tenant, available - lane.pool.available)
            for earlier in line[:place]:
                earlier.overtaken += 1
            return all(earlier.overtaken < MAX_OVERTAKEN for earlier in line[:place])
        if self._shares and not place and self._make_room(sequence, self._shares):
            return True
        self._passed[sequence.tenant] += 1
        # Room that was made for a request is not for those behind it.
        return sequence.overtaken < MAX_OVERTAKEN and sequence not in self._evicted_for

    def _make_room(self, sequence: Sequence, shares: Shares) -> bool:
        """Whether any request was told to leave."""
        lanes = [lane for lane in self._lanes if least_context(sequence) <= lane.max_model_len]
        plans = [plan_eviction(sequence, lane, shares) for lane in lanes]
        possible = [plan for plan in plans if plan.victims is not None]
        plan = min(possible or plans, key=lambda each: (each.lost_rows, each.standing))
        if not plan.victims or sequence in self._evicted_for or not self._admitted.isdisjoint(plan.victims):
            self._bar = min(self._bar, plan.standing * ROUNDING)
            return False
        for victim in plan.victims:
            plan.lane.evict(victim)
        self._evicted_for.add(sequence)
        self._shares = Shares(self._tenants, self._lanes)
        return True

    def _follow_a_leader(self, sequence: Sequence) -> bool:
        """If a running prompt is about to fill blocks that this one needs, wait for it to get that far."""
        for lane in self._lanes:
            if least_context(sequence) > lane.max_model_len:
                continue
            own = sequence.digests(lane.shape)
            most = lane.blocks_for(sequence.reusable)
            for leader, allocation in lane.allocations():
                theirs, next_block = leader.digests(lane.shape), allocation.computed // lane.block_size
                common = range(min(len(own), len(theirs), most))
                if next_block in common and own[next_block] == theirs[next_block]:
                    if allocation.leaving or allocation.outdated or leader.suspect:
                        continue
                    if leader.tenant != sequence.tenant or leader.priority_key > sequence.priority_key:
                        continue
                    shared = bisect_left(common, True, key=lambda depth: own[depth] != theirs[depth])
                    self._queue.discard(sequence)
                    allocation.followers[sequence], sequence.leader = shared * lane.block_size, allocation
                    return True
        return False
