"""The link to the leading scheduler submits jobs, and claims them again from each new leader."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import grpc

from fourstroke.common.metrics import RECOVERIES
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.rpc.leader import LeaderLink
from fourstroke.common.rpc.link import Outbox
from fourstroke.common.rpc.submissions import send_submission
from fourstroke.common.tokens import pack_ids
from fourstroke.gateway.engine.jobs import OpenJob, Rejected, Unavailable
from fourstroke.v1.request_pb2 import Request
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


@dataclass
class _Submission:
    requests: list[Request]  # none, to reset the prefix cache
    verdict: asyncio.Future[Verdict]
    sent_on: Outbox[SubmitRequest] | None = None


class SchedulerLink:
    def __init__(
        self,
        dialer: Dialer,
        jobs: Mapping[str, OpenJob],
        *,
        on_accepted: Callable[[list[Request]], None],
        on_load: Callable[[Load], None],
        before_claims: Callable[[], None],
    ) -> None:
        self.max_model_len: int | None = None
        self._dialer = dialer
        self._jobs = jobs
        self._on_accepted = on_accepted
        self._on_load = on_load
        self._before_claims = before_claims
        self._leader: LeaderLink[SubmitRequest] = LeaderLink()
        self._capacity = Capacity()
        self._undecided: dict[str, _Submission] = {}

    @property
    def obstacle(self) -> str | None:
        if self._leader.outbox is None:
            return self._dialer.refusal or "No scheduler is in reach."
        return self._capacity.obstacle or None

    @property
    def worker_is_loading(self) -> bool:
        return self._leader.outbox is not None and self._capacity.loading

    @property
    def undecided(self) -> int:
        """This many submissions wait for a verdict."""
        return len(self._undecided)

    async def stay_linked(self) -> None:
        await self._dialer.stay_linked(self._link)

    async def submit(self, requests: list[Request]) -> None:
        """Wait until a leader accepts all of them. Raises Unavailable or Rejected."""
        await self._ask(requests[0].id, requests)

    async def reset_prefix_cache(self) -> None:
        await self._ask(f"reset-{secrets.token_hex(16)}", [])

    def pause(self, request_id: str, is_paused: bool) -> None:
        if self._leader.outbox is not None and request_id in self._jobs:
            self._leader.outbox.next.paused[request_id] = is_paused

    def release(self, request_id: str) -> None:
        if self._leader.outbox is not None:
            self._leader.outbox.next.released.append(request_id)

    def refuse_undecided(self, reason: str) -> None:
        for request_id in list(self._undecided):
            self._decide(Verdict(id=request_id, refusal=REFUSAL_BUSY, reason=reason))

    async def _ask(self, name: str, requests: list[Request]) -> None:
        submission = self._undecided[name] = _Submission(requests, asyncio.get_running_loop().create_future())
        self._send(name, submission)
        try:
            verdict = await submission.verdict
        finally:
            self._undecided.pop(name, None)
        if verdict.refusal:
            raise (Rejected if verdict.refusal == REFUSAL_INVALID else Unavailable)(verdict.reason)

    def _send(self, name: str, submission: _Submission) -> None:
        outbox = self._leader.outbox
        if outbox is not None and self._capacity.max_model_len and submission.sent_on is not outbox:
            submission.sent_on = outbox
            if requests := submission.requests:
                send_submission(outbox, requests)
            else:
                outbox.next.cache_resets.append(name)

    async def _link(self, channel: grpc.aio.Channel, address: str) -> None:
        outbox = Outbox(SubmitRequest)
        try:
            stream = SchedulerServiceStub(channel).Submit(outbox.messages(), metadata=self._dialer.metadata)
            async for message in stream:
                if message.fence:
                    if not self._leader.adopt(outbox, message.fence):
                        return
                    self._claim_jobs(outbox)
                if outbox.closed:
                    return
                self._hear(message)
        finally:
            if self._leader.drop(outbox):
                self._on_load(Load())
                for opened in self._jobs.values():
                    opened.interrupt("scheduler")
                if self._jobs:
                    log.warning("Lost the scheduler at %s; %d requests wait", address, len(self._jobs))

    def _claim_jobs(self, outbox: Outbox[SubmitRequest]) -> None:
        self._before_claims()
        for opened in self._jobs.values():
            if opened.accepted and opened.job.script is None:
                request, output = opened.job.request, pack_ids(opened.delivered)
                outbox.with_room(request.ByteSize() + len(output)).claims.add(
                    request=request, output=output, weights=opened.weights
                )
                if opened.outputs.is_paused:
                    outbox.next.paused[request.id] = True
                RECOVERIES.labels("scheduler").inc()

    def _hear(self, message: SubmitResponse) -> None:
        if message.HasField("capacity"):
            self._capacity = message.capacity
            self.max_model_len = message.capacity.max_model_len or self.max_model_len
            for name, submission in self._undecided.items():
                self._send(name, submission)
        if message.HasField("load"):
            self._on_load(message.load)
        for interruption in message.interruptions:
            if opened := self._jobs.get(interruption.id):
                opened.interrupt(interruption.lost, interruption.generated)
        for verdict in message.verdicts:
            self._decide(verdict)

    def _decide(self, verdict: Verdict) -> None:
        if (submission := self._undecided.pop(verdict.id, None)) and not submission.verdict.done():
            submission.verdict.set_result(verdict)
            if not verdict.refusal:
                self._on_accepted(submission.requests)
