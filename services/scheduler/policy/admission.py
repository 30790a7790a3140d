"""The waiting queue decides who is admitted next, and in which lane."""

from bisect import bisect_left, insort
from collections.abc import Collection
from typing import NamedTuple

from fourstroke.scheduler.policy.lane import BY_PRIORITY, Lane
from fourstroke.scheduler.policy.sequence import Sequence

WINDOW = 16  # how many that do not fit are looked past, so that the line's length costs nothing
MAX_OVERTAKEN = 32  # after that, all wait until the one that was overtaken fits
ROWS_PER_RUNNING = 256  # what a running request weighs against rows of prefill, in choosing a lane
RESTORED_WORTH = 0.9  # of a row in the host tier against one on the device, since a load takes time too


class Offer(NamedTuple):
    lane: Lane
    known: list[int]  # the blocks of its cached prefix
    offloaded: list[int]  # the entries of the host tier that go on from there


class WaitingQueue:
    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # by priority key
        self._tried: object = None  # the state of the lanes when nobody could be admitted

    def add(self, sequence: Sequence) -> None:
        insort(self.sequences, sequence, key=BY_PRIORITY)
        if len(self.sequences) <= WINDOW or sequence.priority_key <= self.sequences[WINDOW].priority_key:
            self._tried = None

    def discard(self, sequence: Sequence) -> None:
        place = bisect_left(self.sequences, sequence.priority_key, key=BY_PRIORITY)
        if self.sequences[place : place + 1] == [sequence]:
            del self.sequences[place]
            self._tried = None

    def admit(self, lanes: Collection[Lane]) -> list[Sequence]:
        """Admit whoever fits. Returns, and drops, those that are too long for every lane."""
        state = [(lane, lane.vacancies) for lane in lanes]
        if not self.sequences or not lanes or state == self._tried:
            return []
        longest, too_long, passed = max(lane.max_model_len for lane in lanes), [], 0
        while passed < min(len(self.sequences), WINDOW) and any(lane.free_slots for lane in lanes):
            sequence = self.sequences[passed]
            if _least_context(sequence) > longest:
                too_long.append(self.sequences.pop(passed))
            elif _follow_a_leader(sequence, lanes):
                del self.sequences[passed]
            elif offers := [offer for lane in lanes if (offer := _offer(sequence, lane))]:
                lane, known, offloaded = min(offers, key=_cost) if len(offers) > 1 else offers[0]
                lane.admit(self.sequences.pop(passed), known, offloaded)
                for earlier in self.sequences[:passed]:
                    earlier.overtaken += 1
                if any(earlier.overtaken >= MAX_OVERTAKEN for earlier in self.sequences[:passed]):
                    break
            elif sequence.overtaken >= MAX_OVERTAKEN:
                break
            else:
                passed += 1
        self._tried = state
        return too_long


def _least_context(sequence: Sequence) -> int:
    return min(len(sequence.tokens) + 1, sequence.max_length)


def _follow_a_leader(sequence: Sequence, lanes: Collection[Lane]) -> bool:
    """If a running prompt is about to fill blocks that this one needs, wait for it to get that far."""
    for lane in lanes:
        if _least_context(sequence) > lane.max_model_len:
            continue
        own = sequence.digests(lane.shape)
        most = lane.blocks_for(sequence.reusable)
        for leader, allocation in lane.allocations():
            theirs, next_block = leader.digests(lane.shape), allocation.computed // lane.block_size
            common = range(min(len(own), len(theirs), most))
            if next_block in common and own[next_block] == theirs[next_block]:
                if allocation.leaving or leader.suspect or leader.priority_key > sequence.priority_key:
                    continue
                shared = bisect_left(common, True, key=lambda depth: own[depth] != theirs[depth])
                allocation.followers.append((shared * lane.block_size, sequence))
                return True
    return False


def _offer(sequence: Sequence, lane: Lane) -> Offer | None:
    if not lane.free_slots or _least_context(sequence) > lane.max_model_len:
        return None
    known = lane.pool.match(sequence.digests(lane.shape))
    shared = known[: lane.hit_length(sequence, known) // lane.block_size]
    already_held = sum(1 for block in shared if lane.pool.holders[block])
    needed = lane.blocks_to_admit(sequence) - already_held
    if lane.running:
        needed += _headroom(sequence, lane)
    return Offer(lane, known, lane.offloaded(sequence, known)) if needed <= lane.pool.available else None


def _headroom(sequence: Sequence, lane: Lane) -> int:
    """Blocks for everyone to grow a while. Much longer after each preemption, so that there are few."""
    growth = (lane.block_size << 2 * min(sequence.preemptions, 16)) + 2 * sequence.generated
    blocks = 0
    for each in (sequence, *lane.running):
        length = len(each.tokens)
        final = min(length + growth, each.max_length - 1, lane.max_model_len)
        blocks += max(lane.blocks_for(final) - lane.blocks_for(length), 0)
    return blocks


def _cost(offer: Offer) -> float:
    """Rows of work, less what the lane's caches save."""
    lane = offer.lane
    backlog = sum(max(len(each.tokens) - allocation.computed, 0) for each, allocation in lane.allocations())
    saved = (len(offer.known) + RESTORED_WORTH * len(offer.offloaded)) * lane.block_size
    return backlog + ROWS_PER_RUNNING * len(lane.running) - saved
