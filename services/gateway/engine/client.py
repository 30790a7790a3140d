"""The gateway's view of the other services: hand in jobs, and read their deltas.

It remembers each job's delivered tokens, so that a new scheduler or detok can go on exactly from there.
"""

import asyncio
import contextlib
import logging
import math
from array import array
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

import grpc
from prometheus_client import Metric

from fourstroke.common.metrics import RECOVERIES, export_metrics
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.rpc.leader import LeaderLink
from fourstroke.common.rpc.link import Outbox
from fourstroke.common.tokens import pack_ids
from fourstroke.gateway.engine.jobs import Job, OutputCollector, Rejected, Unavailable
from fourstroke.gateway.metrics import CallStats, Metrics, RequestStats
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tracing import current_trace
from fourstroke.v1.detok_pb2 import DecodeRequest, Delta
from fourstroke.v1.detok_pb2_grpc import DetokServiceStub
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.request_pb2 import FINISH_ABORTED, FINISH_ERROR, Finish, Progress, Request
from fourstroke.v1.scheduler_pb2 import (
    REFUSAL_BUSY,
    REFUSAL_INVALID,
    Capacity,
    Load,
    SubmitRequest,
    SubmitResponse,
    Verdict,
)
from fourstroke.v1.scheduler_pb2_grpc import SchedulerServiceStub

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_MAX_UNDECIDED = 16384  # submissions that wait for a scheduler's verdict


@dataclass(eq=False)
class _DetokLink:
    outbox: Outbox[DecodeRequest] = field(default_factory=lambda: Outbox(DecodeRequest))
    readings: set[str] = field(default_factory=set)


@dataclass
class _Reading:
    job: Job
    outputs: OutputCollector
    index: int
    stats: RequestStats | None  # none for a replay
    delivered: "array[int]" = field(default_factory=lambda: array("i"))
    accepted: bool = False
    detok: _DetokLink | None = None


@dataclass
class _Submission:
    requests: list[Request]
    verdict: asyncio.Future[Verdict]
    sent_on: Outbox[SubmitRequest] | None = None


class EngineClient:
    def __init__(self, settings: GatewaySettings, identity: Identity, metrics: Metrics) -> None:
        self.max_model_len: int | None = None  # tokens of prompt plus output; None until a worker has said
        self._recovery_timeout = settings.recovery_timeout
        self._schedulers = Dialer("scheduler", settings.scheduler_address, settings, identity)
        self._detok_dialer = Dialer("detok", settings.detok_address, settings, identity)
        self._scheduler: LeaderLink[SubmitRequest] = LeaderLink()
        self._capacity = Capacity()
        self._metrics = metrics
        self._running = 0
        self._detoks: list[_DetokLink] = []
        self._undecided: dict[str, _Submission] = {}
        self._readings: dict[str, _Reading] = {}
        self._outage_seconds = math.inf  # nobody is kept waiting for a first start

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep the links up for as long as the block runs."""
        export_metrics("gateway", lambda: len(self._readings))
        for lost in ("scheduler", "detok"):
            RECOVERIES.labels(lost)  # a rate needs the zero before the first one
        links = [
            self._schedulers.stay_linked(self._link_scheduler),
            self._detok_dialer.stay_linked(self._link_detok),
        ]
        tasks = [asyncio.create_task(each) for each in (*links, self._time_outages())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def obstacle(self) -> str | None:
        """Why a request would not be served now; None if it would."""
        if self._scheduler.outbox is None:
            return self._schedulers.refusal or "No scheduler is in reach."
        if self._capacity.obstacle:
            return self._capacity.obstacle
        return None if self._detoks else self._detok_dialer.refusal or "No detok is in reach."

    def measure(self) -> Iterable[Metric]:
        requests = sum(1 for reading in self._readings.values() if reading.stats)
        self._metrics.running.set(min(self._running, requests))  # the scheduler's report is a little older
        self._metrics.waiting.set(max(requests - self._running, 0))
        self._metrics.ready.set(self.obstacle is None)
        return self._metrics.registry.collect()

    async def start(self, jobs: Sequence[Job]) -> OutputCollector:
        """Have all jobs accepted, or none: raises Unavailable or Rejected. Waits out a recovery."""
        if (obstacle := self.obstacle) and self._outage_seconds >= self._recovery_timeout:
            raise Unavailable(obstacle)
        if len(self._undecided) >= _MAX_UNDECIDED:
            raise Unavailable(f"{_MAX_UNDECIDED} requests are waiting for the scheduler already.")
        if not obstacle:
            self._outage_seconds = 0
        outputs = OutputCollector(jobs, self._release)
        call = CallStats(self._metrics, current_trace(), len(jobs))
        for index, job in enumerate(jobs):
            job.request.trace_id = call.trace.id
            stats = RequestStats(call, len(job.request.prompt) // 4) if job.script is None else None
            self._readings[job.request.id] = _Reading(job, outputs, index, stats)
        try:
            if requests := [job.request for job in jobs if job.script is None]:
                await self._submit(requests)
            else:
                self._accept([job.request for job in jobs])
        except BaseException:
            outputs.close()
            raise
        return outputs

    async def _submit(self, requests: list[Request]) -> None:
        submission = _Submission(requests, asyncio.get_running_loop().create_future())
        self._undecided[requests[0].id] = submission
        self._send(submission)
        try:
            verdict = await submission.verdict
        finally:
            self._undecided.pop(requests[0].id, None)
        if verdict.refusal:
            raise (Rejected if verdict.refusal == REFUSAL_INVALID else Unavailable)(verdict.reason)

    def _send(self, submission: _Submission) -> None:
        outbox = self._scheduler.outbox
        if outbox is not None and self._capacity.max_model_len and submission.sent_on is not outbox:
            submission.sent_on = outbox
            outbox.next.submissions.add(requests=submission.requests)

    def _accept(self, requests: list[Request]) -> None:
        for request in requests:
            if reading := self._readings.get(request.id):
                reading.accepted = True
                self._open(reading)

    def _open(self, reading: _Reading) -> None:
        if reading.accepted and reading.detok is None and self._detoks:
            job, reading.detok = reading.job, min(self._detoks, key=lambda detok: len(detok.readings))
            reading.detok.readings.add(job.request.id)
            reading.detok.outbox.next.opened.add(
                id=job.request.id,
                decoding=job.decoding,
                script=job.script,
                delivered_tokens=len(reading.delivered),
                trace_id=job.request.trace_id,
            )

    def _deliver(self, delta: Delta) -> None:
        if reading := self._readings.get(delta.progress.id):
            reading.delivered.extend(delta.progress.tokens)
            reading.outputs.deliver(reading.index, delta)
            if reading.stats:
                reading.stats.advance(delta.progress)
            if finish := delta.progress.finish:
                self._release(delta.progress.id, finish)  # after a stop string, this is what aborts it

    def _release(self, request_id: str, finish: Finish.ValueType = FINISH_ABORTED) -> None:
        if (reading := self._readings.pop(request_id, None)) is None:
            return
        if reading.stats and reading.accepted:
            reading.stats.finish(finish)
        if reading.detok is not None:
            reading.detok.readings.discard(request_id)
            reading.detok.outbox.next.closed.append(request_id)
        if self._scheduler.outbox is not None and reading.job.script is None:
            self._scheduler.outbox.next.released.append(request_id)

    async def _link_scheduler(self, channel: grpc.aio.Channel, address: str) -> None:
        outbox = Outbox(SubmitRequest)
        try:
            stream = SchedulerServiceStub(channel).Submit(
                outbox.messages(), metadata=self._schedulers.metadata
            )
            async for message in stream:
                if message.fence:
                    if not self._scheduler.adopt(outbox, message.fence):
                        return
                    self._claim_requests(outbox)
                if outbox.closed:
                    return
                self._hear_scheduler(message)
        finally:
            if self._scheduler.drop(outbox):
                self._show(Load())
                if self._readings:
                    log.warning("Lost the scheduler at %s; %d requests wait", address, len(self._readings))

    def _show(self, load: Load) -> None:
        self._running = load.running
        self._metrics.show(load)

    def _claim_requests(self, outbox: Outbox[SubmitRequest]) -> None:
        # Deltas still on their way might go past the logs as they are claimed here.
        for detok in [detok for detok in self._detoks if detok.readings]:
            self._drop_detok(detok)
        for reading in self._readings.values():
            if reading.accepted and reading.job.script is None:
                outbox.next.claims.add(request=reading.job.request, output=pack_ids(reading.delivered))
                RECOVERIES.labels("scheduler").inc()

    def _hear_scheduler(self, message: SubmitResponse) -> None:
        if message.HasField("capacity"):
            self._capacity = message.capacity
            self.max_model_len = message.capacity.max_model_len or self.max_model_len
            for submission in self._undecided.values():
                self._send(submission)
        if message.HasField("load"):
            self._show(message.load)
        for verdict in message.verdicts:
            self._decide(verdict)

    def _decide(self, verdict: Verdict) -> None:
        if (submission := self._undecided.pop(verdict.id, None)) and not submission.verdict.done():
            submission.verdict.set_result(verdict)
            if not verdict.refusal:
                self._accept(submission.requests)

    async def _link_detok(self, channel: grpc.aio.Channel, address: str) -> None:
        link = _DetokLink()
        try:
            stream = DetokServiceStub(channel).Decode(
                link.outbox.messages(), metadata=self._detok_dialer.metadata
            )
            async for message in stream:
                if link.outbox.closed:
                    return
                if link not in self._detoks:
                    self._detoks.append(link)
                    self._reopen()
                for delta in message.deltas:
                    self._deliver(delta)
        except grpc.aio.AioRpcError:
            if link.readings:
                log.warning("Lost the detok at %s; %d requests move", address, len(link.readings))
                RECOVERIES.labels("detok").inc(len(link.readings))
            raise
        finally:
            self._drop_detok(link)
            self._reopen()

    def _drop_detok(self, link: _DetokLink) -> None:
        link.outbox.close()
        if link in self._detoks:
            self._detoks.remove(link)
        while link.readings:
            self._readings[link.readings.pop()].detok = None

    def _reopen(self) -> None:
        for reading in self._readings.values():
            self._open(reading)

    async def _time_outages(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if (obstacle := self.obstacle) is None:
                self._outage_seconds = 0
            elif not (self._scheduler.outbox and self._capacity.loading):
                self._outage_seconds += _TICK_SECONDS
                if self._outage_seconds >= self._recovery_timeout:
                    self._give_up(
                        f"The server did not recover in {self._recovery_timeout:g} seconds. {obstacle}"
                    )

    def _give_up(self, reason: str) -> None:
        for request_id in list(self._undecided):
            self._decide(Verdict(id=request_id, refusal=REFUSAL_BUSY, reason=reason))
        for request_id in [name for name, reading in self._readings.items() if reading.accepted]:
            self._deliver(Delta(progress=Progress(id=request_id, finish=FINISH_ERROR, error=reason)))
