"""Whether a lane has room for a request, and which lane suits it best."""

from collections import Counter
from typing import NamedTuple

from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.policy.tenants import Tenants

ROWS_PER_RUNNING = 256  # what a running request weighs against rows of prefill, in choosing a lane
RESTORED_WORTH = 0.9  # of a row in the host tier against one on the device, since a load takes time too


class Offer(NamedTuple):
    lane: Lane
    known: list[int]  # the blocks of its cached prefix
    offloaded: list[int]  # the entries of the host tier that go on from there


def least_context(sequence: Sequence) -> int:
    return min(len(sequence.tokens) + 1, sequence.max_length)


def make_offer(sequence: Sequence, lane: Lane) -> Offer | None:
    if not lane.free_slots or least_context(sequence) > lane.max_model_len:
        return None
    known = lane.pool.match(sequence.digests(lane.shape))
    needed = lane.blocks_to_admit(sequence) - len(held_already(sequence, lane, known))
    if lane.running:
        needed += sum(headroom(sequence, lane).values())
    return Offer(lane, known, lane.offloaded(sequence, known)) if needed <= lane.pool.available else None


def held_already(sequence: Sequence, lane: Lane, known: list[int]) -> list[int]:
    """Those of its cached blocks that cost nothing, because others hold them."""
    shared = known[: lane.hit_length(sequence, known) // lane.block_size]
    return list(filter(lane.pool.holders.__getitem__, shared))


def headroom(sequence: Sequence, lane: Lane) -> dict[Sequence, int]:
    """Blocks for everyone to grow a while. Much longer after each preemption, so that there are few."""
    growth = lane.block_size << 2 * min(sequence.preemptions, 16)
    if not sequence.stood_aside:
        growth += 2 * sequence.generated
    blocks = {}
    for each in (sequence, *lane.running):
        length = len(each.tokens)
        final = min(length + growth, each.max_length - 1, lane.max_model_len)
        blocks[each] = max(lane.blocks_for(final) - lane.blocks_for(length), 0)
    return blocks


def offer_cost(sequence: Sequence, tenants: Tenants, offer: Offer) -> float:
    """Rows of work, less what the lane's caches save. Another tenant's rows delay it only by their share."""
    lane, backlogs = offer.lane, Counter[str]()
    for each, allocation in lane.allocations():
        backlogs[each.tenant] += max(len(each.tokens) - allocation.computed, 0)
    saved = (len(offer.known) + RESTORED_WORTH * len(offer.offloaded)) * lane.block_size
    own = backlogs.pop(sequence.tenant, 0)
    per_weight = (own + len(sequence.tokens) - saved) / tenants.weight(sequence.tenant)
    others = sum(min(rows, per_weight * tenants.weight(tenant)) for tenant, rows in backlogs.items())
    return own + others + ROWS_PER_RUNNING * len(lane.running) - saved
