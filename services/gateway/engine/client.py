"""The engine client is the gateway's view of the other services: jobs go in, and their deltas come out.

It remembers each job's delivered tokens, so that a new scheduler or detok can go on exactly from there.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence

from prometheus_client import Metric

from fourstroke.common.metrics import RECOVERIES, export_metrics
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.gateway.engine.detok_links import DetokLinks
from fourstroke.gateway.engine.jobs import Job, OpenJob, OutputCollector, Unavailable
from fourstroke.gateway.engine.outage import OutageTimer
from fourstroke.gateway.engine.scheduler_link import SchedulerLink
from fourstroke.gateway.engine.stats import CallStats, RequestStats
from fourstroke.gateway.metrics import Metrics
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants.quotas import Lease
from fourstroke.gateway.tracing import current_trace
from fourstroke.v1.detok_pb2 import Delta
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.request_pb2 import FINISH_ABORTED, FINISH_ERROR, Finish, Progress, Request

_MAX_UNDECIDED = 16384  # submissions that wait for a scheduler's verdict


class EngineClient:
    def __init__(self, settings: GatewaySettings, identity: Identity, metrics: Metrics) -> None:
        self._metrics = metrics
        self._jobs: dict[str, OpenJob] = {}
        self._outage = OutageTimer(settings.recovery_timeout)
        self._detoks = DetokLinks(
            Dialer("detok", settings.detok_address, settings, identity), self._jobs, self._deliver
        )
        self._scheduler = SchedulerLink(
            Dialer("scheduler", settings.scheduler_address, settings, identity),
            self._jobs,
            on_accepted=self._accept,
            on_load=metrics.show,
            # Deltas still on their way might go past the logs as they are claimed.
            before_claims=self._detoks.drop_busy,
        )

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep the links up for as long as the block runs."""
        export_metrics("gateway", lambda: len(self._jobs))
        for lost in ("scheduler", "detok"):
            RECOVERIES.labels(lost)  # a rate needs the zero before the first one
        timer = self._outage.run(
            lambda: self.obstacle, paused=lambda: self._scheduler.worker_is_loading, give_up=self._give_up
        )
        loops = (self._scheduler.stay_linked(), self._detoks.stay_linked(), timer)
        tasks = [asyncio.create_task(each) for each in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def max_model_len(self) -> int | None:
        """Prompt and output together may have this many tokens. It is None until a worker has said."""
        return self._scheduler.max_model_len

    @property
    def open_calls(self) -> int:
        return len({opened.outputs for opened in self._jobs.values()})

    @property
    def obstacle(self) -> str | None:
        """Why a request would not be served now; None if it would."""
        return self._scheduler.obstacle or self._detoks.obstacle

    def measure(self) -> Iterable[Metric]:
        requests = sum(1 for opened in self._jobs.values() if opened.stats)
        self._metrics.paused.set(sum(opened.outputs.is_paused for opened in self._jobs.values()))
        return self._metrics.collect(requests, ready=self.obstacle is None)

    async def start(self, jobs: Sequence[Job], reply_id: str, lease: Lease) -> OutputCollector:
        """Have all jobs accepted, or none: raises Unavailable or Rejected. Waits out a recovery."""
        if (obstacle := self.obstacle) and self._outage.expired:
            raise Unavailable(obstacle)
        if self._scheduler.undecided >= _MAX_UNDECIDED:
            raise Unavailable(f"{_MAX_UNDECIDED} requests are waiting for the scheduler already.")
        if not obstacle:
            self._outage.reset()
        outputs = OutputCollector(jobs, self._release, self._scheduler.pause)
        call = CallStats(self._metrics, current_trace(), reply_id, len(jobs), lease)
        for index, job in enumerate(jobs):
            job.request.trace_id = call.trace.id
            stats = RequestStats(call, index, job.request) if job.script is None else None
            self._jobs[job.request.id] = OpenJob(job, outputs, index, stats)
        try:
            if requests := [job.request for job in jobs if job.script is None]:
                await self._scheduler.submit(requests)
            else:
                self._accept([job.request for job in jobs])
        except BaseException:
            outputs.close()
            raise
        return outputs

    async def reset_prefix_cache(self) -> None:
        """Raises Unavailable."""
        if obstacle := self._scheduler.obstacle:
            raise Unavailable(obstacle)
        await self._scheduler.reset_prefix_cache()

    def _accept(self, requests: list[Request]) -> None:
        for request in requests:
            if opened := self._jobs.get(request.id):
                opened.accepted = True
                self._detoks.assign(opened)

    def _deliver(self, delta: Delta) -> None:
        if opened := self._jobs.get(delta.progress.id):
            if not opened.delivered:
                opened.weights = delta.progress.weights
            opened.delivered.extend(delta.progress.tokens)
            opened.outputs.deliver(opened.index, delta)
            if opened.stats:
                opened.stats.advance(delta.progress)
            if finish := delta.progress.finish:
                self._release(delta.progress.id, finish)  # after a stop string, this is what aborts it

    def _release(self, request_id: str, finish: Finish.ValueType = FINISH_ABORTED) -> None:
        if (opened := self._jobs.pop(request_id, None)) is None:
            return
        if opened.stats and opened.accepted:
            opened.stats.finish(finish)
        self._detoks.release(request_id)
        if opened.job.script is None:
            self._scheduler.release(request_id)

    def _give_up(self, reason: str) -> None:
        self._scheduler.refuse_undecided(reason)
        for request_id in [name for name, opened in self._jobs.items() if opened.accepted]:
            self._deliver(Delta(progress=Progress(id=request_id, finish=FINISH_ERROR, error=reason)))
