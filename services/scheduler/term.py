"""One scheduler's time as the leader, from reading Redis to being deposed or stopped."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection

from fourstroke.common.metrics import RECOVERIES
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.rpc.identity import without_weights
from fourstroke.common.rpc.link import Outbox
from fourstroke.scheduler.links.groups import Groups
from fourstroke.scheduler.links.intake import GatewayLink, Intake
from fourstroke.scheduler.links.loads import report_loads
from fourstroke.scheduler.links.readers import Readers
from fourstroke.scheduler.policy.digests import BlockShape
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.scheduler.store.committer import Committer
from fourstroke.scheduler.store.redis_store import RedisStore
from fourstroke.scheduler.store.stored import Stored
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.scheduler_pb2 import Capacity, FollowResponse

log = logging.getLogger(__name__)

CLAIM_SECONDS = 5  # for a gateway to claim its requests from a new leader
JOIN_SECONDS = 1  # for known workers to join, so that requests go back to the one that has their cache
REPORT_SECONDS = 0.1


class Term:
    def __init__(
        self,
        fence: int,
        store: RedisStore,
        workers: Dialer,
        settings: SchedulerSettings,
        on_change: Callable[["Term"], None],
    ) -> None:
        self.fence = fence
        self.scheduler = Scheduler(settings.decode_pace)
        self.readers = Readers()
        self.committer = Committer(
            self.scheduler, store, fence, self.readers.publish, self._changed, self._note_loss
        )
        self.groups = Groups(
            self.scheduler, store, self.committer, workers, fence, self._changed, self._note_loss
        )
        self.intake = Intake(self.scheduler, self.committer, self.groups, settings)
        self.capacity = Capacity()
        self.gateways: set[GatewayLink] = set()
        self.detoks: set[Outbox[FollowResponse]] = set()
        self.over = False
        self._identity = Identity()
        self._on_change = on_change

    @property
    def identity(self) -> Identity:
        """What callers must agree with."""
        return without_weights(self.committer.identity)

    def recover(self, stored: Stored) -> None:
        """Block tables become prefix-cache entries, so a request finds its blocks as any other hit does."""
        self.committer.identity = stored.identity
        self._identity = self.identity
        self.scheduler.culprits.restore(stored.culprits)
        for record, lane, blocks in stored.requests:
            sequence = Sequence(record.request)
            sequence.read_log(record.log)
            sequence.weights = sequence.weights or stored.identity.weights
            self.scheduler.recover(sequence)
            source = record if record.block_size else stored.identity
            if lane is not None and source.block_size:
                shape = BlockShape(source.block_size, source.block_overlap)
                digests = sequence.digests(shape)[: min(record.filled // shape.size, len(blocks))]
                self.scheduler.journal.note_blocks(lane, blocks, digests, record.step)

    async def run(self, known_workers: int, open_doors: Callable[[], None]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.committer.run())
                tasks.create_task(self.groups.dialer.stay_linked(self.groups.link))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(JOIN_SECONDS):
                        while len(self.groups.joined) < known_workers:  # noqa: ASYNC110
                            await asyncio.sleep(0.005)
                self.groups.settled.set()
                self._changed()
                open_doors()
                tasks.create_task(self._drop_unclaimed())
                while True:
                    await asyncio.sleep(REPORT_SECONDS)
                    report_loads(self.scheduler, self.intake, self.gateways)
                    if not self.groups.joined:
                        self._changed()  # a worker may have been refused, which raises no event
        finally:
            self.over = True
            self._hang_up()

    async def _drop_unclaimed(self) -> None:
        await asyncio.sleep(CLAIM_SECONDS)
        if self.scheduler.unclaimed:
            log.warning("Dropping %d requests that no gateway has claimed", len(self.scheduler.unclaimed))
        for request_id in list(self.scheduler.unclaimed):
            self.scheduler.release(request_id)
        self.committer.soon()

    def _changed(self) -> None:
        if joined := self.groups.joined:
            self.intake.max_model_len = max(group.limits.max_model_len for group in joined)
            self.intake.routed_experts_bytes = max(group.limits.routed_experts_bytes for group in joined)
            self.intake.vocab_size = joined[0].limits.vocab_size
        capacity = Capacity(obstacle=self.committer.trouble or "", max_model_len=self.intake.max_model_len)
        if not joined and not capacity.obstacle:
            capacity.loading = self.groups.loading > 0
            absent = self.groups.dialer.refusal or "No worker is in reach."
            capacity.obstacle = "A worker is loading the model." if capacity.loading else absent
        if self._identity != self.identity:  # callers must show that they fit the new model
            self._identity = self.identity
            self._hang_up()
        if capacity != self.capacity:
            self.capacity = capacity
            for link in self.gateways:
                link.outbox.next.capacity.CopyFrom(capacity)
        self._on_change(self)
        self.groups.pump()

    def _note_loss(self, lost: str, sequences: Collection[Sequence]) -> None:
        RECOVERIES.labels(lost).inc(len(sequences))
        for sequence in sequences:
            if link := self.intake.owners.get(sequence.id):
                link.outbox.next.interruptions.add(id=sequence.id, lost=lost, generated=sequence.generated)

    def _hang_up(self) -> None:
        for link in self.gateways:
            link.outbox.close()
        for outbox in self.detoks:
            outbox.close()
