"""One block pool and the sequences that run on it: their slots, their blocks, and the steps in flight."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from fourstroke.common.failures import LOGITS_NOT_FINITE
from fourstroke.common.tokens import pack_ids
from fourstroke.scheduler.policy.block_pool import BlockPool
from fourstroke.scheduler.policy.digests import BlockShape
from fourstroke.scheduler.policy.host_tier import HostTier
from fourstroke.scheduler.policy.journal import BlockNote, Journal
from fourstroke.scheduler.policy.sequence import Allocation, Sequence
from fourstroke.scheduler.policy.step_cost import StepWork, count_pairs
from fourstroke.v1.request_pb2 import FINISH_LENGTH, Speculation
from fourstroke.v1.scheduler_pb2 import Events
from fourstroke.v1.worker_pb2 import Batch, BatchResult, DescribeResponse, TransferResult

BY_PRIORITY = attrgetter("priority_key")
LEAST_STORED_BLOCKS = 8  # of a running sequence at a time, so that transfers are few


class ScheduledSpan(NamedTuple):
    sequence: Sequence
    allocation: Allocation
    rows: int
    drafts: int  # of those rows


@dataclass
class InFlightStep:
    """What a step that has not come back yet is working on."""

    spans: dict[int, ScheduledSpan] = field(default_factory=dict)  # by slot
    copied: list[int] = field(default_factory=list)  # sources and targets, held until then
    trial: bool = False
    decodes: int = 0
    decode_history: int = 0  # of all those
    proposes: int = 0  # drafts for each
    prefill_rows: int = 0
    prefill_pairs: int = 0

    def work(self, verified: int | None = None) -> StepWork:
        """A worker may have `verified` fewer drafts than it had rows for."""
        if verified is None:
            verified = sum(span.drafts for span in self.spans.values())
        rows = self.decodes + verified
        return StepWork(
            decode_rows=rows,
            decode_pairs=rows * self.decode_history / max(self.decodes, 1),
            draft_passes=self.proposes if self.decodes else 0,
            prefills=min(self.prefill_rows, 1),
            prefill_rows=self.prefill_rows,
            prefill_pairs=self.prefill_pairs,
        )


class Lane:
    def __init__(
        self,
        name: str,
        limits: DescribeResponse,
        journal: Journal,
        requeue: Callable[[Sequence], None],
        last_in_order: Callable[["Lane"], Sequence],
        tier: HostTier | None,
    ) -> None:
        self.name = name
        self.limits = limits
        self.block_size = limits.block_size
        self.shape = BlockShape(limits.block_size, limits.identity.block_overlap)
        self.budget = limits.max_num_batched_tokens
        self.max_model_len = limits.max_model_len
        self.drafts = limits.draft_tokens
        self.lookahead = limits.lookahead
        self.stages = max(limits.pipeline_stages, 1)
        self.pool = BlockPool(limits.num_blocks)
        self.tier = tier
        self.running: list[Sequence] = []  # by priority key
        self.in_flight: deque[InFlightStep] = deque()
        self.next_step = InFlightStep(proposes=self.drafts)
        self.last_step = 0  # that came back
        self.vacancies = 0  # how often room was made: admission tries again when this changes
        self.events = Events()  # not reported yet
        # With no more slots than rows, every sequence that decodes gets a row in every step.
        self.slots = min(limits.max_num_seqs, self.budget)
        self.free_slots = list(range(self.slots - 1, -1, -1))
        self.proposed = [0] * self.slots  # drafts that each slot's latest step was asked for
        self._journal = journal
        self._requeue = requeue
        self._last_in_order = last_in_order
        self._batch = Batch()  # of the next step
        self._launched = 0

    @property
    def has_work(self) -> bool:
        batch, transfers = self._batch, self.tier and self.tier.has_work
        return bool(batch.slots or batch.vacated_slots or batch.copy_sources or transfers)

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def blocks_to_admit(self, sequence: Sequence) -> int:
        return self.blocks_for(min(len(sequence.tokens) + self.lookahead, self._limit(sequence)))

    def hit_length(self, sequence: Sequence, known: list[int]) -> int:
        return min(len(known) * self.block_size, sequence.reusable)

    def offloaded(self, sequence: Sequence, known: list[int]) -> list[int]:
        """The host tier's entries that go on from the `known` blocks."""
        depths = range(len(known), self.blocks_for(sequence.reusable))
        return self.tier.match(sequence.digests(self.shape), depths) if self.tier else []

    def allocations(self) -> Iterator[tuple[Sequence, Allocation]]:
        return ((sequence, sequence.allocation) for sequence in self.running if sequence.allocation)

    def blocks_leaving(self) -> int:
        """Those that only a transfer to the host tier still holds."""
        stores = [each for each in self.tier.transfers() if not each.is_load] if self.tier else []
        return sum(self.pool.holders[block] == 1 for store in stores for block in store.blocks)

    def idle_notes(self) -> list[BlockNote]:
        newest_first = ((block, self.pool.digest_of[block]) for block in reversed(self.pool.idle))
        return [
            BlockNote(block, digest, self.last_step, depth)
            for depth, (block, digest) in enumerate(newest_first)
            if digest
        ]

    def admit(self, sequence: Sequence, known: list[int], offloaded: list[int]) -> None:
        """Admit a sequence with blocks for its whole log. The pool and the tier have matched its start."""
        computed = self.hit_length(sequence, known)
        shared, needed = computed // self.block_size, self.blocks_to_admit(sequence)
        # Going on inside a shared block takes a copy of it.
        source = known[shared : shared + bool(computed % self.block_size)]
        idle = sum(not self.pool.holders[block] for block in known[: shared + len(source)])
        if source and self.pool.available - idle < needed - shared:
            source, computed = [], shared * self.block_size
        self.pool.hold([*known[:shared], *source])
        blocks = known[:shared] + [self.pool.take() for _ in range(needed - shared)]
        if source:
            self.pool.hold([blocks[shared]])
            self.next_step.copied += (*source, blocks[shared])
            self._batch.copy_sources.extend(source)
            self._batch.copy_targets.append(blocks[shared])
        limit = self._limit(sequence)
        end = max(limit - 1, sequence.prompt_length)
        allocation = sequence.allocation = Allocation(
            self.name, self.free_slots.pop(), blocks, computed, limit, end, shared, self.shape
        )
        hit = computed
        if self.tier and offloaded:
            depths, hit = slice(shared, shared + len(offloaded)), self.hit_length(sequence, known + offloaded)
            self.tier.load(sequence, blocks[depths], offloaded, sequence.digests(self.shape)[depths])
            allocation.loading = True
        allocation.first_computed, allocation.first_length = hit, len(sequence.tokens)
        sequence.count_hit(hit, hit - computed if self.tier else None)
        insort(self.running, sequence, key=BY_PRIORITY)
        self._journal.changed.add(sequence.id)

    def dismiss(self, sequence: Sequence) -> None:
        """The one way out of a lane. Blocks that a step or a transfer still uses are not handed on."""
        allocation = sequence.allocation
        assert allocation is not None
        allocation.leaving = True
        self._release_followers(allocation, everyone=True)
        if allocation.rows_in_flight or allocation.loading:
            return
        if self.tier:
            self._store(sequence, allocation, least=1)
            if sequence.error == LOGITS_NOT_FINITE:  # a restart must cure what a faulty card wrote
                self.tier.forget(allocation.entries)
            self.tier.release(allocation.entries)
        self.running.remove(sequence)
        if allocation.announced:
            self._batch.vacated_slots.append(allocation.slot)
        self.free_slots.append(allocation.slot)
        self.proposed[allocation.slot] = 0
        if not allocation.outdated:
            digests = sequence.digests(self.shape)[: allocation.filled // self.block_size]
            self._journal.note_blocks(self.name, allocation.blocks, digests, allocation.step)
        self.pool.release(allocation.blocks)
        self.vacancies += 1
        sequence.allocation = None
        self._requeue(sequence)

    def evict(self, sequence: Sequence) -> None:
        """It makes way for another tenant."""
        self.events.preemptions += bool(sequence.allocation and sequence.allocation.announced)
        sequence.stood_aside = True
        self.dismiss(sequence)

    def reset_cache(self) -> None:
        """What running sequences compute from now on rests on older blocks, so it is not cached either."""
        self.pool.forget_all()
        if self.tier:
            self.tier.forget_all()
        for sequence, allocation in self.allocations():
            allocation.outdated = True
            self._release_followers(allocation, everyone=True)
            self._journal.changed.add(sequence.id)

    def grow(self, allocation: Allocation, positions: int) -> bool:
        """Whether the sequence has blocks for this many. May preempt another sequence, or this one."""
        while len(allocation.blocks) * self.block_size < min(positions + self.lookahead, allocation.limit):
            if self.pool.available:
                allocation.blocks.append(self.pool.take())
            elif not self._preempt() or allocation.leaving:
                return False
        return True

    def add_rows(self, sequence: Sequence, allocation: Allocation, rows: int, drafts: int = 0) -> None:
        if not allocation.announced:
            self._batch.arrivals.add(
                slot=allocation.slot,
                request=sequence.request,
                output=pack_ids(sequence.tokens[sequence.prompt_length :]),
                computed_tokens=allocation.computed,
                scored_tokens=sequence.prompt_length if sequence.generated else len(sequence.prompt_scores),
                blocks=allocation.blocks,
                routed_tokens=sequence.routed_tokens,
            )
        else:
            for block in allocation.blocks[allocation.announced :]:
                self._batch.growing_slots.append(allocation.slot)
                self._batch.new_blocks.append(block)
        allocation.announced = len(allocation.blocks)
        self._batch.slots.append(allocation.slot)
        self._batch.counts.append(rows)
        step = self.next_step
        if len(sequence.tokens) - allocation.computed > 1:
            step.prefill_rows += rows
            step.prefill_pairs += count_pairs(allocation.computed, rows)
        else:
            step.decodes += 1
            step.decode_history += allocation.computed
        self.proposed[allocation.slot] = step.proposes
        allocation.computed += rows
        allocation.rows_in_flight += rows
        allocation.drafts_in_flight += drafts
        allocation.planned = self._launched
        step.spans[allocation.slot] = ScheduledSpan(sequence, allocation, rows, drafts)
        self._index(sequence, allocation)  # steps run in order, so later ones can count on these blocks
        if allocation.followers:
            self._release_followers(allocation)

    def limit_drafts(self, drafts: int) -> None:
        """The step that is being planned proposes no more than this for each sequence."""
        self.next_step.proposes = drafts

    def launch(self) -> Batch:
        """What has been planned, which is in flight from now on."""
        batch = self._batch
        if self.next_step.proposes < self.drafts:
            batch.draft_tokens = self.next_step.proposes
        if self.tier:
            batch.transfers.extend(self.tier.launch())
        self.in_flight.append(self.next_step)
        self._batch, self.next_step = Batch(), InFlightStep(proposes=self.drafts)
        self._launched += 1
        return batch

    def absorb(self, step: int, result: BatchResult) -> None:
        returned = self.in_flight.popleft()
        self.last_step = step
        self._extend_logs(returned.spans, result)
        if result.speculation.drafts:
            add_speculation(self.events.speculation, result.speculation)
        sampled = Counter(result.slots) if self.drafts else Counter()
        for sequence, allocation, rows, drafts in returned.spans.values():
            allocation.rows_in_flight -= rows
            if drafts:
                allocation.drafts_in_flight -= drafts
                allocation.computed -= rows - max(sampled[allocation.slot], 1)
            done = allocation.computed - allocation.rows_in_flight
            allocation.filled, allocation.step = min(done, len(sequence.tokens), allocation.end), step
            self._index(sequence, allocation)
            self._store(sequence, allocation, LEAST_STORED_BLOCKS)
            if sequence.crashes and done >= sequence.crash_site.stop:
                sequence.crashes = 0
            if done >= allocation.limit and not sequence.finish and not sequence.max_tokens:
                sequence.finish = FINISH_LENGTH  # it only wanted its prompt read
            self._journal.changed.add(sequence.id)
            outgrown = sequence.generated and len(sequence.tokens) >= allocation.limit
            if sequence.finish or allocation.leaving or outgrown:
                self.dismiss(sequence)
        if returned.copied:
            self.pool.release(returned.copied)
            self.vacancies += 1

    def absorb_transfer(self, result: TransferResult) -> None:
        """The oldest transfer in flight has ended. What a load has missed is computed instead."""
        assert self.tier is not None
        transfer, sequence = self.tier.finish(result.whole)
        lost = len(transfer.blocks) - result.whole
        self.events.transfers.add(
            is_load=transfer.is_load, bytes=result.bytes, seconds=result.seconds, lost_blocks=lost
        )
        if sequence is None:
            self.pool.release(transfer.blocks)
            self.vacancies += any(not self.pool.holders[block] for block in transfer.blocks)
            return
        allocation = sequence.allocation
        assert allocation is not None
        allocation.loading, before = False, allocation.computed
        allocation.computed = min(before + result.whole * self.block_size, sequence.reusable)
        sequence.count_hit(allocation.computed, allocation.computed - before)
        self._index(sequence, allocation)
        self._release_followers(allocation)
        if allocation.leaving:
            self.dismiss(sequence)

    def abandon(self) -> list[Sequence]:
        """The worker is lost, and its steps in flight with it. Returns those that are proved the cause."""
        alone, guilty = any(step.trial for step in self.in_flight), []
        self.tier = None  # nothing more can be stored
        for sequence, allocation in list(self.allocations()):
            if allocation.rows_in_flight and sequence.blame(
                range(allocation.filled, allocation.computed), alone
            ):
                guilty.append(sequence)
            allocation.rows_in_flight, allocation.loading = 0, False
            self.dismiss(sequence)
        return guilty

    def _limit(self, sequence: Sequence) -> int:
        return min(sequence.max_length, self.max_model_len)

    @staticmethod
    def _extend_logs(spans: dict[int, ScheduledSpan], result: BatchResult) -> None:
        for scores in result.scores:
            if not (sequence := spans[scores.slot].sequence).finish:
                sequence.prompt_scores += scores.prompt
                sequence.scores += scores.output
        for slot in result.routed_experts:
            spans[slot].sequence.add_routed_experts(result.routed_experts[slot])
        for slot, token in zip(result.slots, result.tokens, strict=True):
            if not (sequence := spans[slot].sequence).finish:
                sequence.append(token)
        for failure in result.failures:
            spans[failure.slot].sequence.fail(failure.error)

    def _preempt(self) -> bool:
        """Take the blocks of the last in order, unless some are about to come free anyway."""
        copying = any(step.copied for step in (*self.in_flight, self.next_step))
        if (
            copying
            or self.blocks_leaving()
            or any(allocation.leaving for _, allocation in self.allocations())
        ):
            return False
        victim = self._last_in_order(self)
        if victim.allocation and victim.allocation.announced:
            victim.preemptions += 1
            victim.stood_aside = False
            self.events.preemptions += 1
        self.dismiss(victim)
        return True

    def _index(self, sequence: Sequence, allocation: Allocation) -> None:
        full = (
            min(allocation.computed, len(sequence.tokens) - self.shape.overlap, allocation.end)
            // self.block_size
        )
        if allocation.indexed < full and not allocation.outdated:
            digests = sequence.digests(self.shape)
            for depth in range(allocation.indexed, full):
                self.pool.index(allocation.blocks[depth], digests[depth])
            allocation.indexed = full

    def _store(self, sequence: Sequence, allocation: Allocation, least: int) -> None:
        """A block is copied out only once its step has come back, so no draft or guess is in it."""
        full = min(allocation.filled, len(sequence.tokens) - self.shape.overlap) // self.block_size
        if self.tier and full - len(allocation.entries) >= least and not allocation.outdated:
            self.pool.hold(self.tier.store(allocation, sequence.digests(self.shape), full))

    def _release_followers(self, allocation: Allocation, everyone: bool = False) -> None:
        for follower, position in list(allocation.followers.items()):
            if everyone or position <= allocation.computed:
                del allocation.followers[follower]
                follower.leader = None
                self._requeue(follower)


def add_speculation(total: Speculation, more: Speculation) -> None:
    total.drafts += more.drafts
    total.draft_tokens += more.draft_tokens
    total.accepted_tokens += more.accepted_tokens
    for own, added in (
        (total.draft_tokens_per_pos, more.draft_tokens_per_pos),
        (total.accepted_tokens_per_pos, more.accepted_tokens_per_pos),
    ):
        own[:] = [sum(counts) for counts in zip_longest(own, added, fillvalue=0)]
