"""One block pool and the sequences that run on it: seats them, plans their steps, absorbs the results."""

from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from fourstroke.common.tokens import pack_ids
from fourstroke.scheduler.journal import BlockNote, Journal
from fourstroke.scheduler.pool import BlockPool
from fourstroke.scheduler.sequence import Seat, Sequence
from fourstroke.v1.request_pb2 import FINISH_LENGTH
from fourstroke.v1.worker_pb2 import Batch, BatchResult, DescribeResponse

BY_RANK = attrgetter("rank")


class Span(NamedTuple):
    sequence: Sequence
    seat: Seat
    end: int


@dataclass
class Flight:
    """What a step that has not come back yet is working on."""

    spans: dict[int, Span] = field(default_factory=dict)  # by slot
    copied: list[int] = field(default_factory=list)  # sources and targets, held until then
    trial: bool = False


class Lane:
    def __init__(
        self, name: str, limits: DescribeResponse, journal: Journal, requeue: Callable[[Sequence], None]
    ) -> None:
        self.name = name
        self.block_size = limits.block_size
        self.budget = limits.max_num_batched_tokens
        self.max_model_len = limits.max_model_len
        self.pool = BlockPool(limits.num_blocks)
        self.running: list[Sequence] = []  # by rank
        self.flights: deque[Flight] = deque()
        self.last_step = 0  # that came back
        self.vacancies = 0  # how often room was made: admission tries again when this changes
        self.unreported_preemptions = 0
        # With no more slots than rows, every sequence that decodes gets a row in every step.
        self.free_slots = list(range(min(limits.max_num_seqs, self.budget) - 1, -1, -1))
        self._journal = journal
        self._requeue = requeue
        self._batch, self._flight = Batch(), Flight()  # of the next step

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def seats(self) -> Iterator[tuple[Sequence, Seat]]:
        return ((sequence, sequence.seat) for sequence in self.running if sequence.seat)

    def idle_notes(self) -> list[BlockNote]:
        newest_first = ((block, self.pool.digest_of[block]) for block in reversed(self.pool.idle))
        return [
            BlockNote(block, digest, self.last_step, depth)
            for depth, (block, digest) in enumerate(newest_first)
            if digest
        ]

    def admit(self, sequence: Sequence, known: list[int]) -> None:
        """Seat a sequence with blocks for its whole log. `known` is what the pool matched of it."""
        shared, rest = divmod(min(len(known) * self.block_size, sequence.reusable), self.block_size)
        blocks, missing = known[:shared], self.blocks_for(len(sequence.tokens)) - shared
        self.pool.hold(blocks)
        copies = rest and self.pool.available > missing  # going on inside a shared block takes a copy of it
        if copies:
            self.pool.hold([known[shared]])
        blocks += [self.pool.take() for _ in range(missing)]
        if copies:
            self.pool.hold([blocks[shared]])
            self._flight.copied += (known[shared], blocks[shared])
            self._batch.copy_sources.append(known[shared])
            self._batch.copy_targets.append(blocks[shared])
        computed = shared * self.block_size + (rest if copies else 0)
        limit = min(sequence.max_length, self.max_model_len)
        sequence.take_seat(Seat(self.name, self.free_slots.pop(), blocks, computed, limit, indexed=shared))
        insort(self.running, sequence, key=BY_RANK)
        self._journal.changed.add(sequence.id)

    def dismiss(self, sequence: Sequence) -> None:
        """The one way out of a seat. Blocks that a step in flight still uses are not handed on."""
        seat = sequence.seat
        assert seat is not None
        seat.leaving = True
        self._release_followers(seat, everyone=True)
        if seat.steps_in_flight:
            return
        self.running.remove(sequence)
        if seat.announced:
            self._batch.vacated_slots.append(seat.slot)
        self.free_slots.append(seat.slot)
        digests = sequence.digests(self.block_size)[: seat.filled // self.block_size]
        self._journal.note_blocks(self.name, seat.blocks, digests, seat.step)
        self.pool.release(seat.blocks)
        self.vacancies += 1
        sequence.seat = None
        self._requeue(sequence)

    def plan(self) -> None:
        self._plan_prefills(*self._plan_decodes())

    def find_suspect(self) -> Sequence | None:
        """A sequence that has come to the place where workers crashed."""
        return next((each for each in self.running if each.crashes and self._on_trial(each)), None)

    def plan_trial(self, suspect: Sequence) -> None:
        """Plan a step for a suspect alone, so that a crash is its doing and nobody else's."""
        seat = suspect.seat
        assert seat is not None
        rows = min(len(suspect.tokens) - seat.computed, self.budget)
        if rows > 1 or self._can_decode(suspect, seat):
            self._add(suspect, seat, rows)
            self._flight.trial = True

    @property
    def has_work(self) -> bool:
        return bool(self._batch.slots or self._batch.vacated_slots or self._batch.copy_sources)

    def launch(self) -> Batch:
        """What has been planned, which is in flight from now on."""
        batch = self._batch
        self.flights.append(self._flight)
        self._batch, self._flight = Batch(), Flight()
        return batch

    def absorb(self, step: int, result: BatchResult) -> None:
        flight = self.flights.popleft()
        self.last_step = step
        spans = flight.spans
        for scores in result.scores:
            if not (sequence := spans[scores.slot].sequence).finish:
                sequence.prompt_scores += scores.prompt
                sequence.scores += scores.output
        for slot, token in zip(result.slots, result.tokens, strict=True):
            if not (sequence := spans[slot].sequence).finish:
                sequence.append(token, spans[slot].seat.limit)
        for failure in result.failures:
            spans[failure.slot].sequence.fail(failure.error)
        for sequence, seat, end in spans.values():
            seat.steps_in_flight -= 1
            seat.filled, seat.step = min(end, len(sequence.tokens)), step
            self._index(sequence, seat)
            if sequence.crashes and end >= sequence.crash_site.stop:
                sequence.crashes = 0
            if end >= seat.limit and not sequence.finish:  # it only wanted its prompt read
                sequence.finish = FINISH_LENGTH
            self._journal.changed.add(sequence.id)
            if sequence.finish or seat.leaving:
                self.dismiss(sequence)
        if flight.copied:
            self.pool.release(flight.copied)
            self.vacancies += 1

    def abandon(self) -> None:
        """The worker is lost, and its steps in flight with it."""
        for sequence, seat in list(self.seats()):
            if seat.steps_in_flight:
                sequence.blame(range(seat.filled, seat.computed))
            seat.steps_in_flight = 0
            self.dismiss(sequence)

    def _plan_decodes(self) -> tuple[int, list[tuple[Sequence, Seat]]]:
        """Returns the rows left, and the sequences that have more than one position to compute."""
        rows, prefills = self.budget, []
        for sequence in self.running[:]:
            seat = sequence.seat
            if seat is None or seat.leaving or (sequence.crashes and self._on_trial(sequence)):
                continue
            if len(sequence.tokens) - seat.computed > 1:
                prefills.append((sequence, seat))
            elif self._can_decode(sequence, seat):
                self._add(sequence, seat, 1)
                rows -= 1
        return rows, [(sequence, seat) for sequence, seat in prefills if not seat.leaving]

    def _plan_prefills(self, rows: int, prefills: list[tuple[Sequence, Seat]]) -> None:
        """The first in rank is sure of half the rows; the rest go to whichever finish soonest."""
        wanted = {sequence: self._prefill_end(sequence) - seat.computed for sequence, seat in prefills}
        granted = {sequence: min(wanted[sequence], (rows + 1) // 2) for sequence, _ in prefills[:1]}
        rows -= sum(granted.values())
        for sequence in sorted(wanted, key=lambda each: (each.rank[0], wanted[each])):
            if not rows:
                break
            more = min(wanted[sequence] - granted.get(sequence, 0), rows)
            granted[sequence] = granted.get(sequence, 0) + more
            rows -= more
        for sequence, seat in prefills:
            if granted.get(sequence):
                self._add(sequence, seat, granted[sequence])

    def _on_trial(self, sequence: Sequence) -> bool:
        seat = sequence.seat
        assert seat is not None
        return sequence.suspect and not seat.leaving and seat.computed >= sequence.crash_site.start

    def _prefill_end(self, sequence: Sequence) -> int:
        length = len(sequence.tokens)
        return min(length, sequence.crash_site.start) if sequence.suspect else length

    def _can_decode(self, sequence: Sequence, seat: Seat) -> bool:
        """Whether one more row is wanted and has a block. May preempt another sequence, or this one."""
        if seat.computed >= max(seat.limit - 1, len(sequence.tokens)):
            return False
        if seat.computed < len(seat.blocks) * self.block_size:
            return True
        while not self.pool.available:
            copying = any(flight.copied for flight in (*self.flights, self._flight))
            if copying or any(other.leaving for _, other in self.seats()):
                return False  # blocks are about to come free
            victim = self.running[-1]
            assert victim.seat is not None
            victim.preemptions += victim.seat.announced
            self.unreported_preemptions += victim.seat.announced
            self.dismiss(victim)
            if seat.leaving:
                return False
        seat.blocks.append(self.pool.take())
        if seat.announced:
            self._batch.growing_slots.append(seat.slot)
            self._batch.new_blocks.append(seat.blocks[-1])
        return True

    def _add(self, sequence: Sequence, seat: Seat, rows: int) -> None:
        if not seat.announced:
            seat.announced = True
            self._batch.arrivals.add(
                slot=seat.slot,
                request=sequence.request,
                output=pack_ids(sequence.tokens[sequence.prompt_length :]),
                computed_tokens=seat.computed,
                scored_tokens=sequence.prompt_length if sequence.generated else len(sequence.prompt_scores),
                blocks=seat.blocks,
            )
        self._batch.slots.append(seat.slot)
        self._batch.counts.append(rows)
        seat.computed += rows
        seat.steps_in_flight += 1
        self._flight.spans[seat.slot] = Span(sequence, seat, seat.computed)
        self._index(sequence, seat)  # steps run in order, so later ones can count on these blocks
        if seat.followers:
            self._release_followers(seat)

    def _index(self, sequence: Sequence, seat: Seat) -> None:
        full = min(seat.computed, len(sequence.tokens)) // self.block_size
        if seat.indexed < full:
            digests = sequence.digests(self.block_size)
            for depth in range(seat.indexed, full):
                self.pool.index(seat.blocks[depth], digests[depth])
            seat.indexed = full

    def _release_followers(self, seat: Seat, everyone: bool = False) -> None:
        followers, seat.followers = seat.followers, []
        for position, follower in followers:
            if everyone or position <= seat.computed:
                self._requeue(follower)
            else:
                seat.followers.append((position, follower))
