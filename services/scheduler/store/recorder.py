"""Turns what changed in the scheduler into Redis commands, and into the progress to publish after them."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

from fourstroke.common.tokens import pack_ids
from fourstroke.scheduler.policy.journal import Notes
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.policy.sequence import Allocation, Sequence
from fourstroke.scheduler.store import layout
from fourstroke.v1.record_pb2 import Record
from fourstroke.v1.request_pb2 import Progress

Command = tuple[str | bytes | int, ...]

_NOTES_PER_COMMAND = 1024  # Lua passes only some thousands of arguments
MOST_NEW_BYTES = 4 << 20  # of requests in one commit, which copies them several times while tokens wait


@dataclass
class Commit:
    whole: bool  # it replaces all requests in Redis, instead of adding to them
    commands: list[Command] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    deferred: set[str] = field(default_factory=set)  # requests that Redis gets only with a later one


@dataclass(slots=True)
class _Mark:
    """How much of a sequence Redis has."""

    generated: int = 0
    routed: int = 0  # stretches of experts
    finished: bool = False
    allocation: Allocation | None = None
    blocks: int = 0
    step: int = 0
    checksum: int = 0
    blocks_checksum: int = 0


class JournalRecorder:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._marks: dict[str, _Mark] = {}

    def changes(self) -> Commit:
        """Costs as much as has changed, however long the logs and the queue are."""
        commit, journal = Commit(whole=False), self._scheduler.journal.take()
        for request_id in journal.released:
            if self._marks.pop(request_id, None):
                commit.commands += [
                    ("DEL", layout.REQUEST + request_id, layout.BLOCKS + request_id),
                    ("ZREM", layout.QUEUE, request_id),
                    ("HDEL", layout.RUNNING, request_id),
                ]
        self._record_all(filter(None, map(self._scheduler.sequences.get, journal.changed)), commit)
        for lane, notes in journal.notes.items():
            _record_notes(lane, notes, commit)
        _record_patches(journal.patches, commit)
        return commit

    def everything(self) -> Commit:
        commit, journal = Commit(whole=True), self._scheduler.journal.take()
        self._marks.clear()
        self._record_all(self._scheduler.sequences.values(), commit)
        for name, notes in journal.notes.items():
            _record_notes(name, notes, commit)
        for name, lane in self._scheduler.lanes.items():
            _record_notes(name, [lane.idle_notes()], commit)
        tiers = [lane.tier for lane in self._scheduler.lanes.values() if lane.tier]
        _record_patches(journal.patches + [(tier.name, 0, bytes(tier.record)) for tier in tiers], commit)
        return commit

    def _record_all(self, sequences: Iterable[Sequence], commit: Commit) -> None:
        """Small new requests go first, so that they never wait for a large one."""
        new, room = [], MOST_NEW_BYTES
        for sequence in sequences:
            if sequence.id in self._marks:
                self._record(sequence, commit)
            else:
                new.append(sequence)
        for sequence in sorted(new, key=attrgetter("size", "number")):
            if room > 0:
                room -= sequence.size
                self._record(sequence, commit)
            else:
                commit.deferred.add(sequence.id)
        self._scheduler.journal.changed |= commit.deferred

    def _record(self, sequence: Sequence, commit: Commit) -> None:
        commands, record, allocation = commit.commands, Record(), sequence.allocation
        if allocation and allocation.outdated:
            allocation = None  # a successor would put its blocks in the prefix cache
        if is_new := (mark := self._marks.get(sequence.id)) is None:
            mark = self._marks[sequence.id] = _Mark()
            record.request.CopyFrom(sequence.request)
            commands.append(("ZADD", layout.QUEUE, sequence.number, sequence.id))
        assert mark is not None

        if allocation is not mark.allocation:
            self._record_allocation(sequence.id, allocation, commands)
            record.filled = 0
            if allocation:
                record.block_size, record.block_overlap = allocation.shape
                table = allocation.lane.encode() + pack_ids(allocation.blocks)
                record.blocks_checksum = mark.blocks_checksum = zlib.crc32(table)
            mark.allocation, mark.blocks, mark.step = (
                allocation,
                len(allocation.blocks) if allocation else 0,
                0,
            )
        elif allocation and len(allocation.blocks) > mark.blocks:
            table = pack_ids(allocation.blocks[mark.blocks :])
            commands.append(("APPEND", layout.BLOCKS + sequence.id, table))
            record.blocks_checksum = mark.blocks_checksum = zlib.crc32(table, mark.blocks_checksum)
            mark.blocks = len(allocation.blocks)
        if allocation and allocation.step != mark.step:
            record.filled, record.step, mark.step = allocation.filled, allocation.step, allocation.step

        advanced = not mark.finished and (sequence.generated > mark.generated or sequence.finish)
        if advanced:
            sequence.write_log(record.log, mark.generated, mark.routed)
        if fragment := record.SerializeToString():
            key, (fragment, mark.checksum) = (
                layout.REQUEST + sequence.id,
                layout.seal(fragment, mark.checksum),
            )
            commands.append(
                ("SET", key, fragment, "PX", layout.LIFE_MS) if is_new else ("APPEND", key, fragment)
            )
        if advanced:
            record.log.id, record.log.offset = sequence.id, mark.generated
            commit.progress.append(record.log)
            mark.generated, mark.finished = sequence.generated, bool(sequence.finish)
            mark.routed = len(sequence.routed_experts)

    @staticmethod
    def _record_allocation(request_id: str, allocation: Allocation | None, commands: list[Command]) -> None:
        if allocation is None:
            commands += [("HDEL", layout.RUNNING, request_id), ("DEL", layout.BLOCKS + request_id)]
        else:
            commands += [
                ("HSET", layout.RUNNING, request_id, allocation.lane),
                ("SET", layout.BLOCKS + request_id, pack_ids(allocation.blocks), "PX", layout.LIFE_MS),
            ]


def _record_patches(patches: list[tuple[str, int, bytes]], commit: Commit) -> None:
    commit.commands += [("SETRANGE", layout.TIER + name, offset, notes) for name, offset, notes in patches]
    for name in {name for name, _, _ in patches}:
        commit.commands.append(("PEXPIRE", layout.TIER + name, layout.TIER_LIFE_MS))


def _record_notes(lane: str, runs: list[Notes], commit: Commit) -> None:
    notes = chain.from_iterable(runs)
    while arguments := layout.pack_notes(islice(notes, _NOTES_PER_COMMAND)):
        commit.commands.append(("HSET", layout.CACHED + lane, *arguments))
    commit.commands.append(("PEXPIRE", layout.CACHED + lane, layout.LIFE_MS))
