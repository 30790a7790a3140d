"""What the HTTP side hands to the engine, and what it gets back."""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fourstroke.gateway.metrics import RequestStats
from fourstroke.v1.detok_pb2 import Decoding, Delta
from fourstroke.v1.request_pb2 import Progress, Request


class Unavailable(Exception):
    """The request cannot be served now, but may be later."""


class Rejected(Exception):
    """The request can never be served as it is."""


@dataclass(frozen=True)
class Job:
    request: Request  # its id must be unique across all gateways
    decoding: Decoding
    script: Progress | None = None  # a finished log to decode instead of running the model


class OutputCollector:
    """The deltas of jobs that were started together. `close` it, however reading ends."""

    def __init__(self, jobs: Sequence[Job], release: Callable[[str], None]) -> None:
        self._jobs = jobs
        self._release = release
        self._unfinished = len(jobs)
        self._deltas: list[tuple[int, Delta]] = []  # bounded by the jobs' max_tokens
        self._arrived = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def exhausted(self) -> bool:
        """Every job has finished, and its last delta was read."""
        return not self._unfinished and not self._deltas

    async def read(self, timeout: float | None = None) -> list[tuple[int, Delta]]:
        """All unread deltas, each with its job's index. Empty if this or an earlier `timeout` runs out.

        A timer for each token would cost as much as writing it, so one that is running is left to run.
        """
        if timeout is not None and self._alarm is None:
            self._alarm = asyncio.get_running_loop().call_later(timeout, self._ring)
        await self._arrived.wait()
        self._arrived.clear()
        deltas, self._deltas = self._deltas, []
        return deltas

    def close(self) -> None:
        """Abort whatever still runs. Never waits, so it is safe while being cancelled."""
        if self._alarm:
            self._alarm.cancel()
        for job in self._jobs:
            self._release(job.request.id)

    def deliver(self, index: int, delta: Delta) -> None:
        self._deltas.append((index, delta))
        self._unfinished -= bool(delta.progress.finish)
        self._arrived.set()

    def _ring(self) -> None:
        self._alarm = None
        self._arrived.set()


@dataclass
class OpenJob:
    """The gateway keeps this of a job until its release, to let another scheduler or detok go on with it."""

    job: Job
    outputs: OutputCollector
    index: int  # among the jobs that were started together
    stats: RequestStats | None  # none for a replay
    delivered: "array[int]" = field(default_factory=lambda: array("i"))
    weights: str = ""  # the digest of those that wrote the delivered tokens
    accepted: bool = False
