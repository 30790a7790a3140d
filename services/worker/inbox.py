"""Takes steps from the scheduler with the highest fence, and remembers what its successor must know."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import grpc
import numpy as np
from prometheus_client import Counter

from fourstroke.common.logs import log_request
from fourstroke.common.metrics import REGISTRY, STAGE_SECONDS
from fourstroke.common.watchdog import PET_SECONDS, Watchdog
from fourstroke.v1.worker_pb2 import Batch, BatchResult, DescribeResponse, RunRequest, RunResponse

log = logging.getLogger(__name__)

Replies = SimpleQueue[RunResponse | None]

_MODEL_SECONDS = STAGE_SECONDS.labels("model")
_IDLE_SECONDS = Counter(
    "fourstroke_worker_idle_seconds",
    "Time waiting for a step while requests were running.",
    registry=REGISTRY,
)


@dataclass(frozen=True)
class Step:
    batch: Batch
    reply: Callable[[BatchResult], None]


class Fenced(Exception):
    """Another scheduler has shown a higher fence."""


class Inbox:
    def __init__(self, description: DescribeResponse) -> None:
        self.steps: SimpleQueue[Step | None] = SimpleQueue()  # bounded by the scheduler's steps in flight
        self.fence = 0
        self._description = description
        self._block_size = description.block_size
        self._lock = threading.Lock()
        self._driver: Replies | None = None
        self._last_step = 0
        self.occupied: set[int] = set()
        self._assigned_at = np.zeros(description.num_blocks, "<u8")
        self._queued = self._answered = 0
        self._answered_at = 0.0

    def serve(self, requests: Iterator[RunRequest]) -> Iterator[RunResponse]:
        if (claim := next(requests, None)) is None:
            return
        replies: Replies = SimpleQueue()
        self._take_over(claim.fence, replies)
        threading.Thread(target=self._receive, args=(requests, replies), daemon=True).start()
        yield from iter(replies.get, None)
        if claim.fence < self.fence:
            raise Fenced

    def watch(self, step_timeout: float) -> None:
        """End the process if a step hangs. A long prefill is many steps, so it never looks like one."""
        watchdog, seen = Watchdog(step_timeout), -1
        while True:
            if self._answered != seen or self._answered == self._queued:
                seen = self._answered
                watchdog.pet()
            time.sleep(PET_SECONDS)

    def _take_over(self, fence: int, replies: Replies) -> None:
        with self._lock:
            if fence < self.fence:
                raise Fenced
            previous, self._driver, self.fence = self._driver, replies, fence
            if previous is not None:
                previous.put(None)
            if self.occupied:
                self._queue(Batch(vacated_slots=self.occupied), self._last_step, SimpleQueue())
            greeting = RunResponse(step=self._last_step, incarnation=self._description.incarnation)
            greeting.assigned_at.append(self._assigned_at.tobytes())
            replies.put(greeting)

    def _receive(self, requests: Iterator[RunRequest], replies: Replies) -> None:
        try:
            for request in requests:
                with self._lock:
                    if self._driver is not replies:
                        break
                    [batch] = request.batches
                    self._queue(batch, request.step, replies)
        except grpc.RpcError:
            log.debug("The link to a scheduler has ended")
        finally:
            replies.put(None)

    def _queue(self, batch: Batch, step: int, replies: Replies) -> None:
        self._last_step, now = step, time.perf_counter()
        if self.occupied and self._answered == self._queued:
            _IDLE_SECONDS.inc(max(now - self._answered_at, 0))
        self.occupied.difference_update(batch.vacated_slots)
        assigned = [*batch.new_blocks, *batch.copy_targets]
        for arrival in batch.arrivals:
            self.occupied.add(arrival.slot)
            log_request(arrival.request.trace_id, "Running from position %d", arrival.computed_tokens)
            assigned += arrival.blocks[arrival.computed_tokens // self._block_size :]
        if assigned:
            self._assigned_at[assigned] = step
        self._queued += 1
        self.steps.put(Step(batch, partial(self._reply, replies, step, now if batch.slots else None)))

    def _reply(self, replies: Replies, step: int, queued_at: float | None, result: BatchResult) -> None:
        replies.put(RunResponse(step=step, results=[result]))
        now = time.perf_counter()
        if queued_at is not None:
            _MODEL_SECONDS.observe(now - max(queued_at, self._answered_at))
        self._answered_at, self._answered = now, self._answered + 1
