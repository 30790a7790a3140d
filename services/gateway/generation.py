"""What the HTTP side hands to the engine, and what it gets back."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


class Generation:
    """The deltas of jobs that were started together. `close` it, however reading ends."""

    def __init__(self, jobs: Sequence[Job], release: Callable[[str], None]) -> None:
        self._jobs = jobs
        self._release = release
        self._unfinished = len(jobs)
        self._deltas: list[tuple[int, Delta]] = []  # bounded by the jobs' max_tokens
        self._arrived = asyncio.Event()

    @property
    def exhausted(self) -> bool:
        """Every job has finished, and its last delta was read."""
        return not self._unfinished and not self._deltas

    async def read(self, timeout: float | None = None) -> list[tuple[int, Delta]]:
        """All unread deltas, each with its job's index. Empty only if `timeout` seconds pass."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        self._arrived.clear()
        deltas, self._deltas = self._deltas, []
        return deltas

    def close(self) -> None:
        """Abort whatever still runs. Never waits, so it is safe while being cancelled."""
        for job in self._jobs:
            self._release(job.request.id)

    def deliver(self, index: int, delta: Delta) -> None:
        self._deltas.append((index, delta))
        self._unfinished -= bool(delta.progress.finish)
        self._arrived.set()
