"""Waiting as a standby until the lease is free."""

import asyncio
import logging
import time
from typing import NamedTuple

import grpc

from fourstroke.common.rpc.dialer import Dialer, Peer
from fourstroke.scheduler.store.redis_store import RedisStore, Unreachable
from fourstroke.v1.worker_pb2 import DescribeRequest, DescribeResponse
from fourstroke.v1.worker_pb2_grpc import WorkerServiceStub

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
DEFER_SECONDS = 3  # after Redis was lost, the leader gets this long to write its copy back
DESCRIBE_SECONDS = 0.5


class Victory(NamedTuple):
    fence: int
    workers: int  # that answered, and are warm


class Election:
    def __init__(self, store: RedisStore, workers: Dialer) -> None:
        self.trouble: str | None = None  # with Redis
        self._store = store
        self._workers = workers
        self._fence_seen = 0

    async def win(self) -> Victory:
        saw_leader, had_record, not_before = False, False, 0.0
        while True:
            try:
                held, has_record = await self._store.look()
                if self.trouble or (had_record and not has_record):
                    not_before = time.monotonic() + DEFER_SECONDS * saw_leader
                self.trouble, had_record = None, has_record
                if held and not saw_leader:
                    log.info("Standing by while another scheduler holds the lease")
                saw_leader |= held
                if not held and time.monotonic() >= not_before and (victory := await self._stand()):
                    return victory
            except Unreachable as error:
                if not self.trouble:
                    log.warning("Waiting for Redis: %s", error)
                self.trouble = str(error)
            await asyncio.sleep(POLL_SECONDS)

    async def _stand(self) -> Victory | None:
        answers = await asyncio.gather(*map(self._describe, await self._workers.find_peers()))
        workers = [answer for answer in answers if answer and not answer.loading]
        self._fence_seen = max([self._fence_seen, *(worker.fence for worker in workers)])
        if not (fence := await self._store.acquire(self._fence_seen)):
            return None
        self._fence_seen = fence
        return Victory(fence, len(workers))

    async def _describe(self, peer: Peer) -> DescribeResponse | None:
        async with self._workers.open(peer) as channel:
            try:
                answer: DescribeResponse = await WorkerServiceStub(channel).Describe(
                    DescribeRequest(), metadata=self._workers.metadata, timeout=DESCRIBE_SECONDS
                )
            except grpc.aio.AioRpcError:
                return None
        return answer
