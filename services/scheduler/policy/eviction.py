"""Which requests make way when their tenants hold more than their share, and another's does not fit."""

from collections import Counter
from typing import NamedTuple

from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.placement import headroom, held_already
from fourstroke.scheduler.policy.sequence import Allocation, Sequence
from fourstroke.scheduler.policy.shares import Shares, block_runs, own_blocks

ROUNDING = 1 - 1e-9  # equal shares must compare as equal
WORK_PER_LOSS = 4  # a turn ends only once it has done this many times the work that its end may undo
DECODES_PER_FULL_STEP = 32  # about as many take as long as one step that is full of prefill


class Eviction(NamedTuple):
    lane: Lane
    standing: float  # of the waiting request's tenant, once it runs
    victims: list[Sequence] | None  # empty if room is coming anyway; None if it cannot be made

    @property
    def lost_rows(self) -> int:
        return sum(victim.allocation.computed for victim in self.victims or () if victim.allocation)


class _Room:
    """What a lane would still lack for a request, as others leave it."""

    def __init__(self, sequence: Sequence, lane: Lane) -> None:
        self._lane = lane
        self._kept = set(held_already(sequence, lane, lane.pool.match(sequence.digests(lane.shape))))
        self._headroom = headroom(sequence, lane)
        self._left = Counter[int]()  # how many of each run's holders
        self.needed = lane.blocks_to_admit(sequence) - len(self._kept)
        self._blocks = lane.pool.available + lane.blocks_leaving() - self.needed
        self._slots = len(lane.free_slots)

    @property
    def lacking_blocks(self) -> int:
        growth = sum(self._headroom.values()) if len(self._headroom) > 1 else 0
        return max(growth - self._blocks, 0)

    @property
    def suffices(self) -> bool:
        return self._slots > 0 and not self.lacking_blocks

    def vacate(self, sequence: Sequence, allocation: Allocation) -> None:
        for run in block_runs(self._lane, allocation):
            self._left[run.first] += 1
            if self._left[run.first] == run.holders and run.first not in self._kept:
                self._blocks += run.length
        self._slots += 1
        del self._headroom[sequence]


def plan_eviction(sequence: Sequence, lane: Lane, shares: Shares) -> Eviction:
    """A victim's tenant is left no worse off than the one that it makes way for, so it cannot strike back."""
    room, candidates = _Room(sequence, lane), dict[str, list[tuple[Sequence, Allocation]]]()
    for each, allocation in lane.allocations():
        if allocation.leaving:
            room.vacate(each, allocation)
        elif each.tenant != sequence.tenant:
            candidates.setdefault(each.tenant, []).append((each, allocation))
    held, standing = (measure(sequence.tenant, 1, room.needed) for measure in (shares.held, shares.standing))
    at_stake = room.lacking_blocks * lane.block_size
    taken, victims = dict.fromkeys(candidates, (0, 0.0)), []  # slots and blocks, as negative numbers
    while not room.suffices:
        tenant = max(candidates, key=lambda name: shares.standing(name, *taken[name]), default=None)
        if tenant is None or shares.standing(tenant, *taken[tenant]) * ROUNDING <= standing:
            return Eviction(lane, standing, None)
        victim, allocation = candidates[tenant].pop()
        after = taken[tenant][0] - 1, taken[tenant][1] - own_blocks(lane, allocation)
        if shares.standing(tenant, *after) >= standing * ROUNDING and (
            shares.held(tenant, *after) >= held * ROUNDING or _had_a_turn(victim, allocation, lane, at_stake)
        ):
            room.vacate(victim, allocation)
            victims.append(victim)
            taken[tenant] = after
        if not candidates[tenant]:
            del candidates[tenant]
    return Eviction(lane, standing, victims)


def _had_a_turn(sequence: Sequence, allocation: Allocation, lane: Lane, at_stake: int) -> bool:
    """Its blocks stay cached, but for those that the newcomer overwrites."""
    decodes = len(sequence.tokens) - allocation.first_length
    work = allocation.filled - allocation.first_computed + decodes * (lane.budget // DECODES_PER_FULL_STEP)
    return work > WORK_PER_LOSS * min(allocation.filled, at_stake)
