"""Keeps Redis equal to the scheduler, one commit at a time, and lets tokens out only after theirs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection

from fourstroke.common.metrics import STAGE_SECONDS
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.store import layout
from fourstroke.scheduler.store.recorder import Command, Commit, JournalRecorder
from fourstroke.scheduler.store.redis_store import RedisStore, Stale, Unreachable
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.request_pb2 import Progress

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.3  # an empty commit renews the lease
RENEW_SECONDS = 15  # of every key's life
RETRY_SECONDS = 0.1
MAX_STEPS_AHEAD = 8  # of Redis; then generation pauses
_COMMIT_SECONDS = STAGE_SECONDS.labels("commit")


class Committer:
    def __init__(
        self,
        scheduler: Scheduler,
        store: RedisStore,
        fence: int,
        publish: Callable[[list[Progress]], None],
        on_change: Callable[[], None],
        on_loss: Callable[[str, Collection[Sequence]], None],
    ) -> None:
        self.identity = Identity()
        self.trouble: str | None = "The scheduler is starting."
        self.room = float("inf")  # bytes in Redis for new requests
        self._scheduler = scheduler
        self._store = store
        self._fence = fence
        self._publish = publish
        self._on_change = on_change  # called when `trouble` or `keeps_up` changes
        self._on_loss = on_loss
        self._recorder = JournalRecorder(scheduler)
        self._due = asyncio.Event()
        self._extra: list[Command] = []
        self._callbacks: list[tuple[Callable[[], None], Collection[str]]] = []
        self._resend: set[str] = set()
        self._steps_ahead = 0
        self._number = 0
        self._recorded_resets = 0
        self._recorded_identity: Identity | None = None  # None: Redis must be written anew
        self._renewed = self._measured = 0.0

    @property
    def keeps_up(self) -> bool:
        return self.trouble is None and self._steps_ahead < MAX_STEPS_AHEAD

    def soon(self, steps: int = 0) -> None:
        self._steps_ahead += steps
        self._due.set()

    def then(self, callback: Callable[[], None], requests: Collection[str] = ()) -> None:
        """Call back once these new requests are in Redis, and all else as it is now."""
        self._callbacks.append((callback, requests))
        self.soon()

    async def committed(self) -> None:
        done = asyncio.Event()
        self.then(done.set)
        await done.wait()

    def resend(self, request_id: str) -> None:
        """Publish this log from its start with the next commit."""
        self._resend.add(request_id)
        self.soon()

    def forget(self, key: str) -> None:
        self._extra.append(("DEL", key))

    async def run(self) -> None:
        """Ends only by raising Deposed."""
        while True:
            try:
                await self.commit()
                await self._measure_room()
            except Stale:
                log.warning("Redis has lost commits; writing everything back")
                self._on_loss("redis", self._scheduler.sequences.values())
                continue
            except Unreachable as error:
                if self.trouble is None:
                    log.warning("Redis is out of reach, so generation pauses: %s", error)
                    self._on_loss("redis", self._scheduler.sequences.values())
                self._set_trouble("Redis is out of reach.")
                await asyncio.sleep(RETRY_SECONDS)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._due.wait()

    async def commit(self) -> None:
        whole = self._recorded_identity != self.identity
        if whole:
            await self._store.look()  # gathering everything is costly, so see first whether Redis is there
        # A Redis that was rolled back may again have what an earlier reset deleted.
        reset = self._scheduler.cache_resets > (0 if whole else self._recorded_resets)
        outdated = await self._store.cache_keys() if reset else []
        whole = whole or self._recorded_identity != self.identity
        self._recorded_resets = self._scheduler.cache_resets
        self._due.clear()
        steps, callbacks, identity = self._steps_ahead, len(self._callbacks), self.identity
        renew = time.monotonic() - self._renewed > RENEW_SECONDS
        started, commit = time.perf_counter(), self._gather(whole, renew)
        commit.commands[:0] = [("DEL", key) for key in outdated]
        self._number += 1
        self._recorded_identity = None  # until the outcome is known
        await self._store.commit(commit, self._fence, self._number, renew)
        self._recorded_identity = identity
        if steps and not whole:
            _COMMIT_SECONDS.observe(time.perf_counter() - started)
        if renew:
            self._renewed = time.monotonic()

        self._publish(commit.progress)
        ready, self._callbacks = self._callbacks[:callbacks], self._callbacks[callbacks:]
        for callback, requests in ready:
            if commit.deferred.isdisjoint(requests):
                callback()
            else:
                self.then(callback, requests)
        if commit.deferred:
            self.soon()
        was_behind = not self.keeps_up
        self._steps_ahead -= steps
        self._set_trouble(None)
        if was_behind:
            self._on_change()

    def _gather(self, whole: bool, renew: bool) -> Commit:
        commit = self._recorder.everything() if whole else self._recorder.changes()
        commit.commands += self._extra
        if whole:
            identity = self.identity.SerializeToString()
            commit.commands.append(("HSET", layout.META, "layout", layout.VERSION, "identity", identity))
        else:
            commit.progress += filter(None, map(self._whole_log, self._resend - commit.deferred))
        if renew:
            for lane in self._scheduler.lanes.values():
                commit.commands.append(("PEXPIRE", layout.CACHED + lane.name, layout.LIFE_MS))
                if lane.tier:
                    commit.commands.append(("PEXPIRE", layout.TIER + lane.tier.name, layout.TIER_LIFE_MS))
        if whole or renew or self._scheduler.culprits.unrecorded:
            commit.commands += self._record_culprits()
        self._extra, self._resend = [], set()
        return commit

    def _record_culprits(self) -> list[Command]:
        culprits = self._scheduler.culprits
        culprits.forget_old()
        culprits.unrecorded = False
        members = [part for digest, until in culprits.until.items() for part in (math.ceil(until), digest)]
        additions: list[Command] = [("ZADD", layout.CULPRITS, *members)] if members else []
        return [("DEL", layout.CULPRITS), *additions, ("PEXPIRE", layout.CULPRITS, layout.LIFE_MS)]

    def _whole_log(self, request_id: str) -> Progress | None:
        sequence = self._scheduler.sequences.get(request_id)
        if sequence is None or not (sequence.generated or sequence.finish):
            return None
        progress = Progress(id=request_id)
        sequence.write_log(progress, 0)
        return progress

    async def _measure_room(self) -> None:
        if time.monotonic() - self._measured > HEARTBEAT_SECONDS and not self._callbacks:
            self.room, self._measured = await self._store.room(), time.monotonic()

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_change()
