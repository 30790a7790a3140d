"""The links to worker groups: lets them join, keeps each supplied with steps, and absorbs the results."""

import asyncio
import logging
import random
import struct
import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc

from fourstroke.common.metrics import STAGE_SECONDS
from fourstroke.common.rpc.dialer import Dialer, Refused
from fourstroke.common.rpc.identity import mismatch, without_weights
from fourstroke.scheduler.policy.host_tier import HostTier
from fourstroke.scheduler.policy.journal import BlockNote
from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.store import layout
from fourstroke.scheduler.store.committer import Committer
from fourstroke.scheduler.store.redis_store import Deposed, RedisStore, Unreachable
from fourstroke.v1.worker_pb2 import (
    DescribeRequest,
    DescribeResponse,
    PrepareRequest,
    RunRequest,
    RunResponse,
)
from fourstroke.v1.worker_pb2_grpc import WorkerServiceStub

if TYPE_CHECKING:
    from fourstroke.v1.worker_pb2_grpc import WorkerServiceAsyncStub

log = logging.getLogger(__name__)

LOADING_POLL_SECONDS = 0.1
# Suspects wait until a worker has lived a while, or outlived another by a while. So kills from outside
# cannot be timed to fall on them, and one failure that takes several groups does not convict them.
PROBATION_SECONDS = (0.5, 2.0)
_PLAN_SECONDS = STAGE_SECONDS.labels("plan")


@dataclass(eq=False)
class Group:
    stub: "WorkerServiceAsyncStub"
    limits: DescribeResponse
    lanes: list[Lane]
    outbox: "asyncio.Queue[RunRequest | None]"
    step: int  # the last one sent
    trials: bool = False
    probation: asyncio.TimerHandle | None = None

    @property
    def has_room(self) -> bool:
        """For a step in each pipeline stage, and one that waits at the worker."""
        return len(self.lanes[0].in_flight) <= self.lanes[0].stages


class Groups:
    def __init__(
        self,
        scheduler: Scheduler,
        store: RedisStore,
        committer: Committer,
        dialer: Dialer,
        fence: int,
        on_change: Callable[[], None],
        on_loss: Callable[[str, Collection[Sequence]], None],
    ) -> None:
        self.joined: list[Group] = []
        self.loading = 0
        self.dialer = dialer
        self.settled = asyncio.Event()  # the workers that the last leader drove have had time to join
        self._scheduler = scheduler
        self._store = store
        self._committer = committer
        self._fence = fence
        self._on_change = on_change
        self._on_loss = on_loss
        self._incarnations: set[str] = set()  # linked now, under whichever address
        self._lost_keys: dict[str, set[str]] = {}  # in Redis, of the last worker at each address

    def pump(self) -> None:
        """Send every step that can be sent now."""
        sent = self._committer.keeps_up
        while sent:
            sent = False
            for group in self.joined:
                if group.has_room and (batches := self._scheduler.plan(group.lanes, group.trials)):
                    group.step += 1
                    group.outbox.put_nowait(RunRequest(step=group.step, batches=batches))
                    sent = True
        if self._scheduler.journal:
            self._committer.soon()

    async def prepare(self, grammar: str) -> str:
        """Have the workers compile a grammar. Returns what is wrong with it, if anything."""
        calls = [
            group.stub.Prepare(PrepareRequest(grammar=grammar), metadata=self.dialer.metadata)
            for group in self.joined
        ]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return next(
            (each.error for each in answers if not isinstance(each, BaseException) and each.error), ""
        )

    async def link(self, channel: grpc.aio.Channel, address: str) -> None:
        stub = WorkerServiceStub(channel)
        limits = await self._await_loaded(stub)
        if self._committer.identity.weights not in ("", limits.identity.weights):
            await self.settled.wait()  # it must not win a race against the weights that answers began with
        if limits.incarnation in self._incarnations:
            return
        self._incarnations.add(limits.incarnation)
        outbox: asyncio.Queue[RunRequest | None] = asyncio.Queue()
        try:
            await self._drive(stub, limits, outbox, address)
        except Unreachable:
            pass  # it joins once Redis is back
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                raise Deposed from None
            raise
        finally:
            outbox.put_nowait(None)
            self._incarnations.discard(limits.incarnation)

    async def _await_loaded(self, stub: "WorkerServiceAsyncStub") -> DescribeResponse:
        limits: DescribeResponse = await stub.Describe(DescribeRequest(), metadata=self.dialer.metadata)
        if not limits.loading:
            return limits
        self.loading += 1
        self._on_change()
        try:
            while limits.loading:
                await asyncio.sleep(LOADING_POLL_SECONDS)
                limits = await stub.Describe(DescribeRequest(), metadata=self.dialer.metadata)
            return limits
        finally:
            self.loading -= 1
            self._on_change()

    async def _drive(
        self,
        stub: "WorkerServiceAsyncStub",
        limits: DescribeResponse,
        outbox: "asyncio.Queue[RunRequest | None]",
        address: str,
    ) -> None:
        self._check(limits)
        outbox.put_nowait(RunRequest(fence=self._fence))
        results = aiter(stub.Run(_drain(outbox), metadata=self.dialer.metadata))
        greeting = await anext(results, None)
        if greeting is None or greeting.incarnation != limits.incarnation:  # it has restarted since
            return
        lanes = await self._open_lanes(limits, greeting, address)
        group = Group(stub, limits, lanes, outbox, greeting.step)
        self._doubt(group)
        self.joined.append(group)
        log.info(
            "The worker at %s has joined, with %d cached blocks",
            address,
            sum(len(lane.pool.idle) for lane in lanes),
        )
        try:
            self._on_change()
            async for result in results:
                started = time.perf_counter()
                self._scheduler.absorb(lanes, result)
                self._committer.soon(steps=int(bool(result.results)))
                self.pump()
                _PLAN_SECONDS.observe(time.perf_counter() - started)
        except grpc.aio.AioRpcError:
            running = [sequence for lane in lanes for sequence in lane.running]
            log.warning(
                "Lost the worker at %s; %d requests will go on elsewhere or later", address, len(running)
            )
            self._on_loss("worker", running)
            raise
        finally:
            self.joined.remove(group)
            for survivor in self.joined:
                self._doubt(survivor)
            for lane in lanes:
                self._scheduler.lose_lane(lane)
            self._lost_keys[address] = _keys(limits)
            self._on_change()

    async def _open_lanes(self, limits: DescribeResponse, greeting: RunResponse, address: str) -> list[Lane]:
        names = _by_pool(limits.incarnation, limits)
        for key in self._lost_keys.pop(address, set()).difference(
            _keys(limits), *(_keys(group.limits) for group in self.joined)
        ):
            self._committer.forget(key)
        resets = None
        while resets != self._scheduler.cache_resets:  # a reset outdates what was read before it
            resets = self._scheduler.cache_resets
            await self._committer.committed()  # Redis needs the latest notes, if this worker was here before
            notes = [await self._store.notes(name) for name in names]
            tiers = [await self._open_tier(name, limits) for name in _by_pool(limits.tier, limits)]
        self._check(limits)
        self._committer.identity = limits.identity
        return [
            self._scheduler.add_lane(name, limits, greeting.step, still_true(stored, assigned_at), tier)
            for name, stored, assigned_at, tier in zip(names, notes, greeting.assigned_at, tiers, strict=True)
        ]

    async def _open_tier(self, name: str, limits: DescribeResponse) -> HostTier | None:
        if not limits.tier_entries:
            return None
        record = await self._store.tier_record(name)
        # A million entries take longer to index than the lease lasts.
        return await asyncio.to_thread(HostTier, name, limits.tier_entries, record, self._scheduler.journal)

    def _check(self, limits: DescribeResponse) -> None:
        """Weights may change while no worker has joined; the rest of a model only if no request is held."""
        known, problem = self._committer.identity, None
        if self.joined:
            problem = mismatch(known, limits.identity, "the other workers", "The worker")
        elif self._scheduler.sequences:
            problem = mismatch(without_weights(known), limits.identity, "the requests in Redis", "The worker")
        if problem:
            raise Refused(problem)

    def _doubt(self, group: Group) -> None:
        if group.probation:
            group.probation.cancel()
        seconds = random.uniform(*PROBATION_SECONDS)
        group.trials, group.probation = (
            False,
            asyncio.get_running_loop().call_later(seconds, self._trust, group),
        )

    def _trust(self, group: Group) -> None:
        if group in self.joined:
            group.trials = True
            self.pump()


def _by_pool(name: str, limits: DescribeResponse) -> list[str]:
    return [f"{name}/{pool}" for pool in range(limits.pools)]


def _keys(limits: DescribeResponse) -> set[str]:
    """Where Redis has what a group's caches hold."""
    names = [layout.CACHED + limits.incarnation, *[layout.TIER + limits.tier] * bool(limits.tier)]
    return {key for name in names for key in _by_pool(name, limits)}


def still_true(notes: list[BlockNote], assigned_at: bytes) -> list[BlockNote]:
    """Without the blocks that later steps were given to write to, whether or not Redis heard of them."""
    steps = struct.unpack(f"<{len(assigned_at) // 8}Q", assigned_at)
    return [note for note in notes if note.block < len(steps) and steps[note.block] <= note.step]


async def _drain(outbox: "asyncio.Queue[RunRequest | None]") -> AsyncIterator[RunRequest]:
    while request := await outbox.get():
        yield request
