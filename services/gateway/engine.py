"""The gateway's view of the other services: hand in jobs, and read their deltas."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import grpc

from fourstroke.common.rpc import Outbox, stay_connected
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import DecodeRequest, Decoding, Delta
from fourstroke.v1.detok_pb2_grpc import DetokServiceStub
from fourstroke.v1.request_pb2 import FINISH_ERROR, Progress, Request
from fourstroke.v1.scheduler_pb2 import REFUSAL_INVALID, Capacity, SubmitRequest, Verdict
from fourstroke.v1.scheduler_pb2_grpc import SchedulerServiceStub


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

    def __init__(self, engine: "Engine", jobs: Sequence[Job]) -> None:
        self._engine = engine
        self._jobs = jobs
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
            self._engine.release(job.request.id)

    def deliver(self, index: int, delta: Delta) -> None:
        self._deltas.append((index, delta))
        self._unfinished -= bool(delta.progress.finish)
        self._arrived.set()


@dataclass(eq=False)
class _DetokLink:
    outbox: Outbox[DecodeRequest] = field(default_factory=lambda: Outbox(DecodeRequest))
    serving: bool = False
    readings: set[str] = field(default_factory=set)


@dataclass
class _Reading:
    job: Job
    generation: Generation
    index: int
    detok: _DetokLink | None = None


class Engine:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._capacity = Capacity()
        self._scheduler: Outbox[SubmitRequest] | None = None
        self._detoks: list[_DetokLink] = []
        self._verdicts: dict[str, asyncio.Future[Verdict]] = {}
        self._readings: dict[str, _Reading] = {}

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep the links up for as long as the block runs."""
        sessions = [(address, self._link_scheduler) for address in self._settings.scheduler_address]
        sessions += [(address, self._link_detok) for address in self._settings.detok_address]
        tasks = [asyncio.create_task(stay_connected(address, session)) for address, session in sessions]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def obstacle(self) -> str | None:
        """Why a request would not be served now; None if it would."""
        if self._scheduler is None:
            return "The scheduler is not reachable."
        if not self._capacity.serving:
            return "The scheduler is waiting for a worker or for Redis."
        if not any(detok.serving for detok in self._detoks):
            return "No detok service is reachable."
        return None

    @property
    def max_model_len(self) -> int | None:
        """Tokens of prompt plus output that a request may have; None until a worker has said."""
        return self._capacity.max_model_len or None

    async def start(self, jobs: Sequence[Job]) -> Generation:
        """Have all jobs accepted, or none: raises Unavailable or Rejected."""
        if self.obstacle:
            raise Unavailable(self.obstacle)
        generation = Generation(self, jobs)
        readings = [_Reading(job, generation, index) for index, job in enumerate(jobs)]
        self._readings.update((reading.job.request.id, reading) for reading in readings)
        try:
            if requests := [job.request for job in jobs if job.script is None]:
                await self._submit(requests)
            for reading in readings:
                self._open(reading)
        except BaseException:
            generation.close()
            raise
        return generation

    def release(self, request_id: str) -> None:
        reading = self._readings.pop(request_id, None)
        if reading is None:
            return
        if reading.detok is not None:
            reading.detok.readings.discard(request_id)
            reading.detok.outbox.next.closed.append(request_id)
        if self._scheduler is not None and reading.job.script is None:
            self._scheduler.next.released.append(request_id)

    async def _submit(self, requests: list[Request]) -> None:
        assert self._scheduler is not None
        self._scheduler.next.submissions.add(requests=requests)
        pending = self._verdicts[requests[0].id] = asyncio.get_running_loop().create_future()
        try:
            verdict = await pending
        finally:
            del self._verdicts[requests[0].id]
        if verdict.refusal:
            raise (Rejected if verdict.refusal == REFUSAL_INVALID else Unavailable)(verdict.reason)

    def _open(self, reading: _Reading) -> None:
        serving = [detok for detok in self._detoks if detok.serving]
        if not serving:
            raise Unavailable("No detok service is reachable.")
        job = reading.job
        reading.detok = min(serving, key=lambda detok: len(detok.readings))
        reading.detok.readings.add(job.request.id)
        reading.detok.outbox.next.opened.add(id=job.request.id, decoding=job.decoding, script=job.script)

    def _deliver(self, delta: Delta) -> None:
        if reading := self._readings.get(delta.progress.id):
            reading.generation.deliver(reading.index, delta)
            if delta.progress.finish:
                self.release(delta.progress.id)

    def _fail(self, request_id: str, error: str) -> None:
        self._deliver(Delta(progress=Progress(id=request_id, finish=FINISH_ERROR, error=error)))

    async def _link_scheduler(self, channel: grpc.aio.Channel) -> None:
        outbox = Outbox(SubmitRequest)
        try:
            async for message in SchedulerServiceStub(channel).Submit(outbox.messages()):
                self._scheduler = outbox
                if message.HasField("capacity"):
                    self._capacity = message.capacity
                for verdict in message.verdicts:
                    if (pending := self._verdicts.get(verdict.id)) and not pending.done():
                        pending.set_result(verdict)
        finally:
            outbox.close()
            if self._scheduler is outbox:
                self._scheduler = None
                for pending in self._verdicts.values():
                    if not pending.done():
                        pending.set_exception(Unavailable("The scheduler was lost."))

    async def _link_detok(self, channel: grpc.aio.Channel) -> None:
        link = _DetokLink()
        self._detoks.append(link)
        try:
            async for message in DetokServiceStub(channel).Decode(link.outbox.messages()):
                if message.HasField("serving"):
                    link.serving = message.serving
                for delta in message.deltas:
                    self._deliver(delta)
        finally:
            link.outbox.close()
            self._detoks.remove(link)
            for request_id in list(link.readings):
                self._fail(request_id, "The detok service was lost.")
