"""The links to the detoks spread jobs over them, and move the jobs of one that is lost."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import grpc

from fourstroke.common.metrics import RECOVERIES
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.rpc.link import Outbox
from fourstroke.gateway.engine.jobs import OpenJob
from fourstroke.v1.detok_pb2 import DecodeRequest, Delta
from fourstroke.v1.detok_pb2_grpc import DetokServiceStub

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _DetokLink:
    outbox: Outbox[DecodeRequest] = field(default_factory=lambda: Outbox(DecodeRequest))
    request_ids: set[str] = field(default_factory=set)


class DetokLinks:
    def __init__(self, dialer: Dialer, jobs: Mapping[str, OpenJob], deliver: Callable[[Delta], None]) -> None:
        self._dialer = dialer
        self._jobs = jobs
        self._deliver = deliver
        self._links: list[_DetokLink] = []
        self._assigned: dict[str, _DetokLink] = {}

    @property
    def obstacle(self) -> str | None:
        return None if self._links else self._dialer.refusal or "No detok is in reach."

    async def stay_linked(self) -> None:
        await self._dialer.stay_linked(self._link)

    def assign(self, opened: OpenJob) -> None:
        """Have the least busy detok decode an accepted job, from where its delivered tokens end."""
        job = opened.job
        if opened.accepted and job.request.id not in self._assigned and self._links:
            link = self._assigned[job.request.id] = min(self._links, key=lambda each: len(each.request_ids))
            link.request_ids.add(job.request.id)
            size = job.decoding.ByteSize() + (job.script.ByteSize() if job.script else 0)
            link.outbox.with_room(size).opened.add(
                id=job.request.id,
                decoding=job.decoding,
                script=job.script,
                delivered_tokens=len(opened.delivered),
                trace_id=job.request.trace_id,
            )

    def release(self, request_id: str) -> None:
        if link := self._assigned.pop(request_id, None):
            link.request_ids.discard(request_id)
            link.outbox.next.closed.append(request_id)

    def drop_busy(self) -> None:
        """Close each link that has jobs, so that no delta which is on its way arrives."""
        for link in [link for link in self._links if link.request_ids]:
            self._drop(link)

    async def _link(self, channel: grpc.aio.Channel, address: str) -> None:
        link = _DetokLink()
        try:
            stream = DetokServiceStub(channel).Decode(link.outbox.messages(), metadata=self._dialer.metadata)
            async for message in stream:
                if link.outbox.closed:
                    return
                if link not in self._links:
                    self._links.append(link)
                    self._assign_all()
                for delta in message.deltas:
                    self._deliver(delta)
        except grpc.aio.AioRpcError:
            if link.request_ids:
                log.warning("Lost the detok at %s; %d requests move", address, len(link.request_ids))
                RECOVERIES.labels("detok").inc(len(link.request_ids))
                for request_id in link.request_ids:
                    self._jobs[request_id].interrupt("detok")
            raise
        finally:
            self._drop(link)
            self._assign_all()

    def _drop(self, link: _DetokLink) -> None:
        link.outbox.close()
        if link in self._links:
            self._links.remove(link)
        while link.request_ids:
            del self._assigned[link.request_ids.pop()]

    def _assign_all(self) -> None:
        for opened in self._jobs.values():
            self.assign(opened)
