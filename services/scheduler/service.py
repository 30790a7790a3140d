"""The scheduler as a process: it stands by, leads for a term, and stands by again."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial

import grpc
from prometheus_client import Gauge

from fourstroke.common.metrics import RECOVERIES, REGISTRY, export_metrics
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.rpc.identity import PROTOCOL
from fourstroke.common.rpc.link import Outbox
from fourstroke.common.rpc.server import SERVER_OPTIONS, AsyncContext, RpcServer, answer, run_until_stopped
from fourstroke.scheduler.links.intake import GatewayLink
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.scheduler.store.election import Election, Victory
from fourstroke.scheduler.store.redis_store import Deposed, RedisStore, Unreachable
from fourstroke.scheduler.term import Term
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.scheduler_pb2 import FollowRequest, FollowResponse, SubmitRequest, SubmitResponse
from fourstroke.v1.scheduler_pb2_grpc import SchedulerServiceServicer, add_SchedulerServiceServicer_to_server

log = logging.getLogger(__name__)

DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"


class SchedulerService(SchedulerServiceServicer):
    def __init__(self, settings: SchedulerSettings) -> None:
        self.rpc = RpcServer("scheduler", settings)
        self.term: Term | None = None
        self._settings = settings
        self._store = RedisStore(settings.redis_url or DEFAULT_REDIS_URL, settings.redis_password_file)
        self._workers = Dialer("worker", settings.worker_address, settings, Identity(protocol=PROTOCOL))
        self._leading = asyncio.Event()

    async def Submit(
        self, request_iterator: AsyncIterator[SubmitRequest], context: AsyncContext
    ) -> AsyncIterator[SubmitResponse]:
        term, link = await self._enter(context), GatewayLink()
        link.outbox.next.MergeFrom(SubmitResponse(fence=term.fence, capacity=term.capacity))
        term.gateways.add(link)
        try:
            async for message in answer(request_iterator, partial(term.intake.handle, link), link.outbox):
                yield message
        finally:
            term.gateways.discard(link)
            if not term.over:
                term.intake.drop(link)

    async def Follow(
        self, request_iterator: AsyncIterator[FollowRequest], context: AsyncContext
    ) -> AsyncIterator[FollowResponse]:
        term, outbox = await self._enter(context), Outbox(FollowResponse)

        def handle(message: FollowRequest) -> None:
            for request_id in message.followed:
                term.readers.follow(outbox, request_id)
                term.committer.resend(request_id)
            for request_id in message.unfollowed:
                term.readers.unfollow(outbox, request_id)

        outbox.next.fence = term.fence
        term.detoks.add(outbox)
        try:
            async for message in answer(request_iterator, handle, outbox):
                yield message
        finally:
            term.detoks.discard(outbox)
            term.readers.drop(outbox)

    async def contend(self) -> None:
        election = Election(self._store, self._workers)
        try:
            while True:
                victory = await election.win()
                try:
                    await self._lead(victory)
                except* Deposed:
                    log.warning("Another scheduler has taken over")
                except* Unreachable:
                    log.warning("Lost Redis while reading it")
        finally:
            await self._store.close()

    async def _lead(self, victory: Victory) -> None:
        term = self.term = Term(victory.fence, self._store, self._workers, self._settings, self._reflect)
        try:
            term.recover(await self._store.load())
            log.info("Leading with fence %d and %d requests", term.fence, len(term.scheduler.sequences))
            await term.run(victory.workers, self._leading.set)
        except asyncio.CancelledError:
            with contextlib.suppress(Unreachable):
                await self._store.release(term.fence)  # a standby need not wait for the lease to run out
            raise
        finally:
            self._leading.clear()
            self.term, self.rpc.identity = None, Identity(protocol=PROTOCOL)
            self.rpc.report(serving=False)

    def _reflect(self, term: Term) -> None:
        self.rpc.report(serving=not term.capacity.obstacle)
        if term.identity.protocol:
            self.rpc.identity = term.identity

    async def _enter(self, context: AsyncContext) -> Term:
        await self.rpc.check(context)
        while self.term is None or self.term.over or not self._leading.is_set():
            await self._leading.wait()
            await asyncio.sleep(0)
        term = self.term
        await self.rpc.check(context)
        return term


def run(settings: SchedulerSettings) -> None:
    run_until_stopped(_serve(settings), settings)


async def _serve(settings: SchedulerSettings) -> None:
    service = SchedulerService(settings)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    add_SchedulerServiceServicer_to_server(service, server)
    service.rpc.open(server, settings.scheduler_listen)
    _export(service, settings)
    await server.start()
    try:
        await service.contend()
    finally:
        await server.stop(grace=None)


def _export(service: SchedulerService, settings: SchedulerSettings) -> None:
    def of_term(read: Callable[[Term], int]) -> Callable[[], int]:
        return lambda: read(term) if (term := service.term) else 0

    export_metrics("scheduler", of_term(lambda term: len(term.scheduler.sequences)), settings.metrics_listen)
    leader = Gauge("fourstroke_leader", "1 if this scheduler holds the lease.", registry=REGISTRY)
    leader.set_function(of_term(lambda _: 1))
    groups = Gauge("fourstroke_worker_groups", "Worker groups that this scheduler drives.", registry=REGISTRY)
    groups.set_function(of_term(lambda term: len(term.groups.joined)))
    for lost in ("worker", "redis"):
        RECOVERIES.labels(lost)  # a rate needs the zero before the first one
