"""Copies blocks between the cache and the host tier, on a thread and a stream that steps do not wait for."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from queue import Queue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.v1.worker_pb2 import Batch, Transfer, TransferResult
from fourstroke.worker.config.shard_spec import WHOLE, Part
from fourstroke.worker.device.stream import Event, Stream

log = logging.getLogger(__name__)

STAGING_BYTES = 64 << 20  # of one copy between a device and the host
DEVICE_BYTES = 3 * STAGING_BYTES  # the staged blocks, and torch's temporaries beside them
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}

Words = NDArray[np.int64]


def entry_words(arrays: Sequence[Tensor]) -> int:
    """An entry has a block of each of these [layers, blocks, ...] arrays, and then a seal."""
    return sum(map(_block_words, arrays)) + 1


def _block_words(array: Tensor) -> int:
    return -(-array.nbytes // array.shape[1] // 8)


class BlockMover:
    """Moves the blocks of some arrays to the rows of `entries`, and back.

    An entry's seal makes its words add up to its key, which stands for the prefix and the model. So one sum
    tells a whole entry from one that is torn, foreign or empty, whoever was killed and whenever.
    """

    def __init__(self, arrays: Sequence[Tensor], stream: Stream, entries: Words, share: Part = WHOLE) -> None:
        """Ranks that hold the same blocks have the same `entries`, and each stores its `share` of them."""
        self.stream = stream
        self.entry_bytes = entries[0].nbytes
        self._entries = entries
        self._share = share
        shape = max(min(STAGING_BYTES // self.entry_bytes, arrays[0].shape[1]), 1), entries.shape[1]
        rows = torch.zeros(shape, dtype=torch.int64, device=stream.place)
        self._pinned = rows if stream.is_host else stream.pinned(rows)
        self._rows = self._own(rows)
        self._sections = []  # each array, and its place in the rows
        for array, section in zip(arrays, rows.split([*map(_block_words, arrays), 1], dim=1), strict=False):
            pages = array.view(*array.shape[:2], -1).view(torch.uint8)
            pages = pages.view(_WORDS[math.gcd(pages.shape[2], 8)])
            layers, _, width = pages.shape
            section = section.view(pages.dtype)[:, : layers * width].unflatten(1, (layers, width))
            self._sections.append((self._own(pages), self._own(section)))

    def warm_up(self) -> None:
        """Loads the kernels and takes the memory of the largest copy. No block changes."""
        blocks = np.zeros(len(self._rows), np.int64)
        self._gather(blocks, blocks)
        self._scatter(blocks)

    def store(self, blocks: Words, entries: Words, keys: Words) -> int:
        """Returns how many of them fell to this rank."""
        own = np.flatnonzero(entries % self._share.of == self._share.number)
        for chunk in self._chunks(own):
            self._gather(blocks[chunk], keys[chunk])
            self._entries[entries[chunk]] = self._pinned.numpy()[: len(chunk)]
        return len(own)

    def load(self, blocks: Words, entries: Words, keys: Words) -> int:
        """Returns how many leading ones were whole. The blocks of the others may hold anything now."""
        for chunk in self._chunks(np.arange(len(blocks))):
            # Any other mode would go through a buffer of its own.
            self._entries.take(entries[chunk], 0, self._pinned.numpy()[: len(chunk)], mode="clip")
            if len(wrong := np.flatnonzero(self._scatter(blocks[chunk]) != keys[chunk])):
                return int(chunk[wrong[0]])
        return len(blocks)

    def _gather(self, blocks: Words, keys: Words) -> None:
        count, indices = len(blocks), self._own(self.stream.upload(blocks))
        for pages, section in self._sections:
            section[:count] = pages[:, indices].swapaxes(0, 1)
        rows = self._rows[:count]
        rows[:, -1] = self._own(self.stream.upload(keys)) - rows[:, :-1].sum(1)
        if not self.stream.is_host:
            self.stream.copy(rows, self._pinned[:count])
            self.stream.record_event().synchronize()

    def _scatter(self, blocks: Words) -> Words:
        """Returns the sum of each row, as it has reached the device."""
        count, indices = len(blocks), self._own(self.stream.upload(blocks))
        if not self.stream.is_host:
            self.stream.copy(self._pinned[:count], self._rows[:count])
        for pages, section in self._sections:
            pages[:, indices] = section[:count].swapaxes(0, 1)
        sums = self.stream.download(torch.as_tensor(self._rows[:count].sum(1)))
        self.stream.record_event().synchronize()
        return sums.numpy()

    def _chunks(self, places: Words) -> Iterator[Words]:
        return (places[first : first + len(self._rows)] for first in range(0, len(places), len(self._rows)))

    def _own(self, tensor: Tensor) -> Any:
        """On the host NumPy does the work, since torch would start threads beside those of the kernels."""
        return tensor.numpy() if self.stream.is_host else tensor


class Offloader:
    def __init__(self, stream: Stream, movers: Sequence[BlockMover], identity: int) -> None:
        """`stream` is the steps' own. Entries of another `identity` are foreign."""
        self.report: Callable[[TransferResult], None] = lambda _: None
        self._stream = stream
        self._movers = movers
        self._identity = identity
        self._queue: Queue[tuple[Event, Transfer | None]] = Queue()  # bounded by the blocks that they hold
        self._queue.put((stream.record_event(), None))
        threading.Thread(target=self._work, name="offloader", daemon=True).start()
        self._queue.join()

    def submit(self, batch: Batch) -> None:
        """Call this before queueing a step's own work, so that its transfers wait only for earlier steps."""
        if batch.await_transfers:
            self._queue.join()
        if batch.transfers:
            earlier_steps = self._stream.record_event()
            for transfer in batch.transfers:
                self._queue.put((earlier_steps, transfer))

    @torch.inference_mode()
    def _work(self) -> None:
        try:
            for mover in self._movers:
                mover.stream = mover.stream.for_copies()
            while True:
                earlier_steps, transfer = self._queue.get()
                earlier_steps.synchronize()
                if transfer is None:
                    for mover in self._movers:
                        mover.warm_up()
                else:
                    self.report(self._run(transfer))
                self._queue.task_done()
        except Exception:
            log.exception("A transfer to or from host memory has failed")
            os._exit(1)  # the main thread may be waiting for a step that waits for this transfer

    def _run(self, transfer: Transfer) -> TransferResult:
        started, result = time.perf_counter(), TransferResult(whole=len(transfer.blocks))
        blocks, entries = np.array(transfer.blocks, np.int64), np.array(transfer.entries, np.int64)
        keys = np.frombuffer(transfer.digests, np.int64).reshape(len(blocks), -1).sum(1) ^ self._identity
        for mover in self._movers:
            moved = (mover.load if transfer.is_load else mover.store)(blocks, entries, keys)
            result.bytes += moved * mover.entry_bytes
            if transfer.is_load:
                result.whole = min(result.whole, moved)
        result.seconds = time.perf_counter() - started
        return result
