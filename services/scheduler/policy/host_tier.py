"""A lane's copies of full blocks in host memory, and the transfers that are moving some out or back."""

import struct
from collections import deque
from collections.abc import Collection
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from fourstroke.scheduler.policy.block_pool import BlockPool
from fourstroke.scheduler.policy.digests import DIGEST_BYTES
from fourstroke.scheduler.policy.journal import Journal
from fourstroke.scheduler.policy.sequence import Allocation, Sequence
from fourstroke.v1.worker_pb2 import Transfer

ENTRY_NOTE = struct.Struct(f"<{DIGEST_BYTES}sQ")  # a digest and its last use, counted from 1; 0 if empty


class PlannedTransfer(NamedTuple):
    """It holds its entries until it has ended. A store holds its blocks too."""

    message: Transfer
    loader: Sequence | None = None


class HostTier:
    """An entry is a block's place in the tier. A running sequence holds its entries as it does its blocks."""

    def __init__(self, name: str, size: int, record: bytes, journal: Journal) -> None:
        """The worker checks each entry that it loads, so an outdated `record` costs only a miss."""
        self.name = name
        self.pool = BlockPool(size)
        self.record = bytearray(record.ljust(size * ENTRY_NOTE.size, b"\0")[: size * ENTRY_NOTE.size])
        self.in_flight: deque[PlannedTransfer] = deque()  # in the order in which they end
        self._planned: list[PlannedTransfer] = []
        self._store = Transfer()  # all sequences share the next step's
        self._unwritten: set[int] = set()
        self.leaving: list[list[int]] = []  # the entries of sequences that wait only for their last store
        self._journal = journal
        # Python's own sort would keep all other threads waiting, for seconds.
        uses = np.frombuffer(self.record, f"V{DIGEST_BYTES},<u8")["f1"]
        uses[uses >= 1 << 62] = 0  # only damage leaves a count so near its end
        by_use = uses.argsort()[size - np.count_nonzero(uses) :].tolist()
        self.pool.restore(
            (entry, ENTRY_NOTE.unpack_from(self.record, entry * ENTRY_NOTE.size)[0]) for entry in by_use
        )
        self._uses = int(uses.max())

    @property
    def has_work(self) -> bool:
        return bool(self._planned or self._store.blocks)

    def transfers(self) -> list[Transfer]:
        """All that have not ended."""
        return [each.message for each in (*self.in_flight, *self._planned)] + [self._store]

    def match(self, digests: list[bytes], depths: range) -> list[int]:
        """The entries that hold these blocks of a log, as far as each is whole."""
        entries = self.pool.match(digests[depths.start : depths.stop])
        whole = next((count for count, entry in enumerate(entries) if entry in self._unwritten), None)
        return entries[:whole]

    def load(self, sequence: Sequence, blocks: list[int], entries: list[int], digests: list[bytes]) -> None:
        self.pool.hold(entries)
        message = Transfer(is_load=True, blocks=blocks, entries=entries, digests=b"".join(digests))
        self._planned.append(PlannedTransfer(message, sequence))

    def store(self, allocation: Allocation, digests: list[bytes], full: int) -> list[int]:
        """Gives its first `full` blocks entries, as far as there is room. Returns those to be copied out."""
        pool, blocks, entries, stored, first = self.pool, [], [], [], len(allocation.entries)
        for block, digest in zip(islice(allocation.blocks, first, full), digests[first:full], strict=True):
            if (entry := pool.block_of.get(digest)) is None:
                if not pool.available:
                    break
                pool.index(entry := pool.take(), digest)
                blocks.append(block)
                entries.append(entry)
                stored.append(digest)
            pool.hold([entry])
            allocation.entries.append(entry)
        self._store.MergeFrom(
            Transfer(blocks=blocks, entries=entries, digests=self._store.digests + b"".join(stored))
        )
        self._unwritten.update(entries)
        self._note(entries)
        return blocks

    def launch(self) -> list[Transfer]:
        """What has been planned, which is in flight from now on."""
        planned, self._planned = self._planned, []
        if self._store.blocks:
            planned.append(PlannedTransfer(self._store))
            self._store = Transfer()
        self.in_flight += planned
        return [each.message for each in planned]

    def finish(self, whole: int) -> PlannedTransfer:
        """The oldest transfer has ended. Past its first `whole` entries nothing can be trusted."""
        transfer = self.in_flight.popleft()
        entries = list(transfer.message.entries)
        self._unwritten.difference_update(entries)
        self.forget(entries[whole:])
        leaving, self.leaving = self.leaving, []
        self._note(entries)
        for table in (entries, *leaving):
            self.release(table)
        return transfer

    def forget(self, entries: list[int]) -> None:
        """These must be held."""
        for entry in entries:
            self.pool.forget(entry)

    def forget_all(self) -> None:
        """Transfers go on, but nothing will find what they have stored."""
        self.pool.forget_all()
        self.record = bytearray(len(self.record))

    def release(self, entries: list[int]) -> None:
        """All go together, or those that were written last would outlast the start of their prefix."""
        if self._unwritten.isdisjoint(entries):
            holders = self.pool.holders
            self._note([entry for entry in entries if holders[entry] == 1])  # the last holder notes the rest
            self.pool.release(entries)
        else:
            self.leaving.append(entries)

    def _note(self, entries: Collection[int]) -> None:
        """The earlier ones count as used later, so that a prefix is evicted from its end."""
        self._uses += len(entries)
        for depth, entry in enumerate(entries):
            digest = None if entry in self._unwritten else self.pool.digest_of[entry]
            note = (digest, self._uses - depth) if digest else (b"", 0)
            ENTRY_NOTE.pack_into(self.record, entry * ENTRY_NOTE.size, *note)
        for _, neighbours in groupby(enumerate(sorted(entries)), lambda pair: pair[1] - pair[0]):
            run = [entry for _, entry in neighbours]
            start, stop = run[0] * ENTRY_NOTE.size, (run[-1] + 1) * ENTRY_NOTE.size
            self._journal.patches.append((self.name, start, bytes(self.record[start:stop])))
