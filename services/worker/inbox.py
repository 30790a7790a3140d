"""Takes steps from the scheduler with the highest fence, and remembers what its successor must know."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue

import grpc
import numpy as np
from prometheus_client import Counter

from fourstroke.common.logs import log_request
from fourstroke.common.metrics import REGISTRY, STAGE_SECONDS
from fourstroke.common.watchdog import PET_SECONDS, Watchdog
from fourstroke.v1.worker_pb2 import (
    Batch,
    BatchResult,
    DescribeResponse,
    RunRequest,
    RunResponse,
    TransferResult,
)
from fourstroke.worker.runner.step import Step

log = logging.getLogger(__name__)

Replies = SimpleQueue[RunResponse | None]
Answer = Callable[[Sequence[BatchResult]], None]  # takes a result for each DP rank

_MODEL_SECONDS = STAGE_SECONDS.labels("model")
_IDLE_SECONDS = Counter(
    "fourstroke_worker_idle_seconds",
    "Time waiting for a step while requests were running.",
    registry=REGISTRY,
)


HandOut = Callable[[Sequence[Batch], Answer], Step]  # gives this rank's part of a step


def keep_whole(batches: Sequence[Batch], answer: Answer) -> Step:
    [batch] = batches
    return Step(batch, lambda report: answer([report.result]))


class Fenced(Exception):
    """Another scheduler has shown a higher fence."""


class Inbox:
    def __init__(self, description: DescribeResponse, hand_out: HandOut = keep_whole) -> None:
        self.steps: SimpleQueue[Step | None] = SimpleQueue()  # bounded by the scheduler's steps in flight
        self.fence = 0
        self._description = description
        self._block_size = description.block_size
        self._lock = threading.Lock()
        self._driver: Replies | None = None
        self._last_step = 0
        self._hand_out = hand_out
        self._occupied: list[set[int]] = [set() for _ in range(description.pools or 1)]  # slots
        self._assigned_at = np.zeros((len(self._occupied), description.num_blocks), "<u8")
        self._queued = self._answered = 0
        self._answered_at = 0.0
        self._transfers: list[deque[Replies]] = [deque() for _ in self._occupied]  # who waits for each
        self._transferred = 0

    @property
    def running(self) -> int:
        return sum(map(len, self._occupied))

    def serve(self, requests: Iterator[RunRequest]) -> Iterator[RunResponse]:
        if (claim := next(requests, None)) is None:
            return
        replies: Replies = SimpleQueue()
        self._take_over(claim.fence, replies)
        threading.Thread(target=self._receive, args=(requests, replies), daemon=True).start()
        yield from iter(replies.get, None)
        if claim.fence < self.fence:
            raise Fenced

    def end_transfer(self, result: TransferResult) -> None:
        """All ranks of a pool have ended its oldest one."""
        self._transfers[result.pool].popleft().put(RunResponse(transfer=result))
        self._transferred += 1

    def watch(self, step_timeout: float) -> None:
        """End the process if a step or a transfer hangs. A long prefill is many steps, and never looks so."""
        watchdog, seen, transferred = Watchdog(step_timeout), -1, -1
        while True:
            steps_move = self._answered != seen or self._answered == self._queued
            if steps_move and (self._transferred != transferred or not any(self._transfers)):
                seen, transferred = self._answered, self._transferred
                watchdog.pet()
            time.sleep(PET_SECONDS)

    def _take_over(self, fence: int, replies: Replies) -> None:
        with self._lock:
            if fence < self.fence:
                raise Fenced
            previous, self._driver, self.fence = self._driver, replies, fence
            if previous is not None:
                previous.put(None)
            if self.running or any(self._transfers):  # whose blocks the new scheduler takes to be free
                batches = [Batch(vacated_slots=slots, await_transfers=True) for slots in self._occupied]
                self._queue(batches, self._last_step, SimpleQueue())
            greeting = RunResponse(step=self._last_step, incarnation=self._description.incarnation)
            greeting.assigned_at.extend(dp_rank.tobytes() for dp_rank in self._assigned_at)
            replies.put(greeting)

    def _receive(self, requests: Iterator[RunRequest], replies: Replies) -> None:
        try:
            for request in requests:
                with self._lock:
                    if self._driver is not replies:
                        break
                    self._queue(request.batches, request.step, replies)
        except grpc.RpcError:
            log.debug("The link to a scheduler has ended")
        finally:
            replies.put(None)

    def _queue(self, batches: Sequence[Batch], step: int, replies: Replies) -> None:
        self._last_step, now = step, time.perf_counter()
        if self._answered == self._queued and self.running:
            _IDLE_SECONDS.inc(max(now - self._answered_at, 0))
        for dp_rank, (batch, occupied) in enumerate(zip(batches, self._occupied, strict=True)):
            occupied.difference_update(batch.vacated_slots)
            assigned = [*batch.new_blocks, *batch.copy_targets]
            for arrival in batch.arrivals:
                occupied.add(arrival.slot)
                log_request(arrival.request.trace_id, "Running from position %d", arrival.computed_tokens)
                assigned += arrival.blocks[arrival.computed_tokens // self._block_size :]
            for transfer in batch.transfers:
                self._transfers[dp_rank].append(replies)
                assigned += transfer.blocks if transfer.is_load else ()
            if assigned:
                self._assigned_at[dp_rank, assigned] = step
        self._queued += 1
        queued_at = now if any(batch.slots for batch in batches) else None
        self.steps.put(self._hand_out(batches, partial(self._reply, replies, step, queued_at)))

    def _reply(
        self, replies: Replies, step: int, queued_at: float | None, results: Sequence[BatchResult]
    ) -> None:
        now = time.perf_counter()
        seconds = 0.0 if queued_at is None else now - max(queued_at, self._answered_at)
        replies.put(RunResponse(step=step, results=results, seconds=seconds))
        if queued_at is not None:
            _MODEL_SECONDS.observe(seconds)
        self._answered_at, self._answered = now, self._answered + 1
