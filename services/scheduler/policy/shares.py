"""What each tenant holds of the slots and blocks, and so whose turn it is."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.sequence import Allocation, Sequence
from fourstroke.scheduler.policy.tenants import Tenants

TURN_SECONDS = 5  # where requests are too large to share by weight, tenants take turns of about this long
MOST_TURNS_AHEAD = 6  # a longer lead is forgiven, so that nobody waits minutes for the others to catch up


class BlockRun(NamedTuple):
    """Neighbours in a block table that the same requests hold."""

    first: int
    length: int
    holders: int


def block_runs(lane: Lane, allocation: Allocation) -> Iterator[BlockRun]:
    """Requests share the starts of their tables, so a search finds the runs without reading each block."""
    blocks, holders, start = allocation.blocks, lane.pool.holders, 0
    while start < len(blocks):
        count, stop = holders[blocks[start]], len(blocks)
        if holders[blocks[-1]] != count:
            stop = bisect_left(blocks, True, start + 1, key=lambda block: holders[block] != count)
        yield BlockRun(blocks[start], stop - start, count)
        start = stop


def own_blocks(lane: Lane, allocation: Allocation) -> float:
    """A shared block is split among its holders."""
    return sum(run.length / run.holders for run in block_runs(lane, allocation))


class Shares:
    """As of now. A request that is leaving does not count."""

    def __init__(self, tenants: Tenants, lanes: Collection[Lane]) -> None:
        self._tenants = tenants
        self._all_slots = sum(lane.slots for lane in lanes)
        self._all_blocks = sum(lane.pool.size for lane in lanes)
        self._slots: defaultdict[str, int] = defaultdict(int)
        self._blocks: defaultdict[str, float] = defaultdict(float)
        for lane in lanes:
            for sequence, allocation in lane.allocations():
                if not allocation.leaving:
                    self.add(sequence.tenant, own_blocks(lane, allocation))

    def add(self, tenant: str, blocks: float) -> None:
        """One more of its requests runs."""
        self._slots[tenant] += 1
        self._blocks[tenant] += blocks

    def held(self, tenant: str, slots: int = 0, blocks: float = 0) -> float:
        """Its part of all slots or of all blocks, whichever is larger, over its weight; with these more."""
        of_slots = (self._slots.get(tenant, 0) + slots) / self._all_slots
        of_blocks = (self._blocks.get(tenant, 0) + blocks) / self._all_blocks
        return max(of_slots, of_blocks) / self._tenants.weight(tenant)

    def standing(self, tenant: str, slots: int = 0, blocks: float = 0) -> float:
        """The lead that it would have after holding as much for a turn. The lowest is served first."""
        return self._tenants.leads[tenant] + TURN_SECONDS * self.held(tenant, slots, blocks)

    def last_in_order(self, lane: Lane) -> Sequence:
        last = {sequence.tenant: sequence for sequence in lane.running}
        return last[max(last, key=self.standing)]

    def charge(self, seconds: float, waiting: Collection[str]) -> None:
        """Those that run have had the model for this long, however little of it they used."""
        tenants, held = self._tenants, {tenant: self.held(tenant) for tenant in self._slots}
        used = sum(part * tenants.weight(tenant) for tenant, part in held.items())
        most = MOST_TURNS_AHEAD * TURN_SECONDS / min(map(tenants.weight, waiting))
        tenants.leads.add({tenant: seconds * part / used for tenant, part in held.items()}, waiting, most)
        tenants.contested_seconds += seconds
