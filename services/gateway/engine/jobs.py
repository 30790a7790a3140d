"""What the HTTP side hands to the engine, and what it gets back."""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

from fourstroke.gateway.engine.stats import RequestStats
from fourstroke.v1.detok_pb2 import Decoding, Delta
from fourstroke.v1.request_pb2 import Progress, Request

MOST_UNREAD = 256  # deltas by which a client may fall behind before its jobs are paused
_STEPS_IN_A_TURN = 8  # whose deltas may arrive together, however fast the client reads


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

    def __init__(
        self, jobs: Sequence[Job], release: Callable[[str], None], pause: Callable[[str, bool], None]
    ) -> None:
        self.is_paused = False
        self._jobs = jobs
        self._release = release
        self._pause = pause
        self._unfinished = len(jobs)
        self._deltas: list[tuple[int, Delta]] = []
        # By each job that has yet to score its prompt: the deltas of that prompt's other choices.
        self._early: dict[int, list[tuple[int, Delta]]] = {
            index: [] for index, job in enumerate(jobs) if job.request.HasField("prompt_logprobs")
        }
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
        if self.is_paused:
            self._set_paused(False)
        return deltas

    def close(self) -> None:
        """Abort whatever still runs. Never waits, so it is safe while being cancelled."""
        if self._alarm:
            self._alarm.cancel()
        for job in self._jobs:
            self._release(job.request.id)

    def deliver(self, index: int, delta: Delta) -> None:
        self._unfinished -= bool(delta.progress.finish)
        if self._early and (first := index - self._jobs[index].request.sampling.choice) in self._early:
            if index != first:
                self._early[first].append((index, deepcopy(delta)))
                return
            self._deltas += [(index, delta), *self._early.pop(first)]
        elif len(self._deltas) < len(self._jobs) * _STEPS_IN_A_TURN:
            self._deltas.append((index, delta))
        else:  # the delta itself would keep its whole step's message in memory
            self._deltas.append((index, deepcopy(delta)))
            if len(self._deltas) > len(self._jobs) * _STEPS_IN_A_TURN + MOST_UNREAD and not self.is_paused:
                self._set_paused(True)
        self._arrived.set()

    def _set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        for job in self._jobs:
            self._pause(job.request.id, is_paused)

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

    def interrupt(self, lost: str, generated: int = 0) -> None:
        if self.stats and self.accepted:
            self.stats.interrupt(lost, generated)
