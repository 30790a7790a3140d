"""The detok as a process: token logs come from the leading scheduler, and deltas go to gateways."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

import grpc

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.logs import log_request
from fourstroke.common.metrics import STAGE_SECONDS, export_metrics
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.rpc.identity import identify
from fourstroke.common.rpc.leader import LeaderLink
from fourstroke.common.rpc.link import Outbox
from fourstroke.common.rpc.server import SERVER_OPTIONS, AsyncContext, RpcServer, answer, run_until_stopped
from fourstroke.detok.reading import Reading
from fourstroke.detok.settings import DetokSettings
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.v1.detok_pb2 import DecodeRequest, DecodeResponse
from fourstroke.v1.detok_pb2_grpc import DetokServiceServicer, add_DetokServiceServicer_to_server
from fourstroke.v1.request_pb2 import Progress
from fourstroke.v1.scheduler_pb2 import FollowRequest
from fourstroke.v1.scheduler_pb2_grpc import SchedulerServiceStub

_REPLAY_SECONDS = 0.002  # for which a script is decoded before other requests get a turn
_DECODE_SECONDS = STAGE_SECONDS.labels("decode")


class DetokService(DetokServiceServicer):
    def __init__(self, checkpoint: Checkpoint, settings: DetokSettings) -> None:
        self.rpc = RpcServer("detok", settings)
        self.rpc.identity = identify(checkpoint)
        self.dialer = Dialer("scheduler", settings.scheduler_address, settings, self.rpc.identity)
        self.readings: dict[str, Reading] = {}
        self._vocabulary = OutputVocabulary.load(checkpoint)
        self._scheduler: LeaderLink[FollowRequest] = LeaderLink()
        self._linked = asyncio.Event()
        self._gateways: set[Outbox[DecodeResponse]] = set()
        self._replays: set[asyncio.Task[None]] = set()

    async def Decode(
        self, request_iterator: AsyncIterator[DecodeRequest], context: AsyncContext
    ) -> AsyncIterator[DecodeResponse]:
        await self.rpc.check(context)
        while self._scheduler.outbox is None:
            await self._linked.wait()
        gateway = Outbox(DecodeResponse)
        gateway.flush()
        self._gateways.add(gateway)
        try:
            async for message in answer(request_iterator, partial(self._handle, gateway), gateway):
                yield message
        finally:
            self._gateways.discard(gateway)
            for request_id in list(self.readings):
                self._close(gateway, request_id)

    async def follow(self, channel: grpc.aio.Channel, address: str) -> None:
        outbox = Outbox(FollowRequest)
        try:
            async for message in SchedulerServiceStub(channel).Follow(
                outbox.messages(), metadata=self.dialer.metadata
            ):
                if message.fence:
                    if not self._scheduler.adopt(outbox, message.fence):
                        return
                    self._start_over(serving=True)
                if outbox.closed:
                    return
                if message.progress:
                    self._decode(message.progress)
        finally:
            if self._scheduler.drop(outbox):
                self._start_over(serving=False)

    def _decode(self, stretches: Iterable[Progress]) -> None:
        with _DECODE_SECONDS.time():
            for progress in stretches:
                if reading := self.readings.get(progress.id):
                    reading.feed(progress)

    def _start_over(self, serving: bool) -> None:
        """Gateways know how far each request was delivered, and open them all again."""
        for gateway in self._gateways:
            gateway.close()
        for reading in self.readings.values():
            reading.finished = True
        self.readings.clear()
        (self._linked.set if serving else self._linked.clear)()
        self.rpc.report(serving)

    def _handle(self, gateway: Outbox[DecodeResponse], message: DecodeRequest) -> None:
        assert self._scheduler.outbox is not None  # or the gateway's link would be closed
        for order in message.opened:
            reading = self.readings[order.id] = Reading(self._vocabulary, order, gateway)
            log_request(order.trace_id, "Decoding from token %d", order.delivered_tokens)
            if order.HasField("script"):
                task = asyncio.create_task(_replay(reading, order.script))
                self._replays.add(task)
                task.add_done_callback(self._replays.discard)
            else:
                request = self._scheduler.outbox.next
                request.followed.append(order.id)
                if order.id in request.unfollowed:
                    request.unfollowed.remove(order.id)
        for request_id in message.closed:
            self._close(gateway, request_id)

    def _close(self, gateway: Outbox[DecodeResponse], request_id: str) -> None:
        if (reading := self.readings.get(request_id)) and reading.gateway is gateway:
            reading.finished = True
            del self.readings[request_id]
            if self._scheduler.outbox is not None:
                self._scheduler.outbox.next.unfollowed.append(request_id)


async def _replay(reading: Reading, script: Progress) -> None:
    """One token at a time, so that a stream has the chunks that the model's own output would."""
    tokens, resumed = list(script.tokens), time.monotonic()
    for offset, token in enumerate(tokens[:-1]):
        if reading.finished or reading.gateway.closed:
            return
        reading.feed(Progress(id=reading.id, tokens=[token], offset=offset))
        if time.monotonic() - resumed > _REPLAY_SECONDS:
            await asyncio.sleep(0)
            resumed = time.monotonic()
    reading.feed(Progress(id=reading.id, tokens=tokens[-1:], offset=len(tokens[:-1]), finish=script.finish))


def run(settings: DetokSettings) -> None:
    run_until_stopped(_serve(Checkpoint.open(settings), settings), settings)


async def _serve(checkpoint: Checkpoint, settings: DetokSettings) -> None:
    service = DetokService(checkpoint, settings)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    add_DetokServiceServicer_to_server(service, server)
    service.rpc.open(server, settings.detok_listen)
    export_metrics("detok", lambda: len(service.readings), settings.metrics_listen)
    await server.start()
    try:
        await service.dialer.stay_linked(service.follow)
    finally:
        await server.stop(grace=None)
