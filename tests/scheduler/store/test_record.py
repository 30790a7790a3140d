"""The record in a real Redis: commits, fences, and a successor that goes on from it."""

import asyncio
import base64
import functools
import json
import random
from pathlib import Path
from queue import SimpleQueue

import pytest

from fourstroke.common.errors import StartupError
from fourstroke.common.rpc.dialer import Dialer
from fourstroke.common.tokens import pack_ids, unpack_ids
from fourstroke.scheduler.links.groups import still_true
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.scheduler.store import layout
from fourstroke.scheduler.store.recorder import Commit
from fourstroke.scheduler.store.redis_store import Deposed, RedisStore, Stale
from fourstroke.scheduler.term import Term
from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.record_pb2 import Record
from fourstroke.v1.request_pb2 import FINISH_LENGTH
from fourstroke.v1.worker_pb2 import RunRequest
from fourstroke.worker.inbox import Fenced, Inbox
from tests.scheduler.paper import PaperWorker, Rig, expected_output, limits, output_of, request
from tests.scheduler.policy.test_properties import check_result, submit_random

SAMPLE = Path(__file__).with_name("layout-1.json")
LANE, TIER = "paper/0", "memory/0"


def on_a_loop(test):
    return functools.wraps(test)(lambda *arguments, **keywords: asyncio.run(test(*arguments, **keywords)))


class Succession(Rig):
    """One paper worker behind the real inbox, and the schedulers that drive it in turn."""

    def __init__(self, shape, redis_url, client):
        super().__init__(shape, workers=0)
        self.store, self.client = RedisStore(redis_url), client
        self.worker, self.inbox = PaperWorker(shape), Inbox(shape)
        self.published, self.reads_back = {}, True

    async def take_over(self, expire_lease=True):
        if expire_lease:
            self.client.delete(layout.LEASE)
        settings = SchedulerSettings()
        fence = await self.store.acquire(self.inbox.fence)
        term = self.term = Term(
            fence, self.store, Dialer("worker", (), settings, Identity()), settings, lambda _: None
        )
        term.committer._publish = self._publish
        term.recover(await self.store.load())
        term.committer.identity = Identity(protocol=1, block_size=self.limits.block_size)
        await term.committer.commit()

        self.replies = SimpleQueue()
        self.inbox._take_over(fence, self.replies)
        greeting = self.replies.get()
        self.run_worker()  # the steps of the last scheduler still run
        notes = still_true(await self.store.notes(LANE), greeting.assigned_at[0])
        self.scheduler, self.steps = term.scheduler, greeting.step
        tier = await term.groups._open_tier(TIER, self.limits)
        self.lane = self.scheduler.add_lane(LANE, self.limits, greeting.step, notes, tier)

    def run_worker(self):
        while not self.inbox.steps.empty():
            step = self.inbox.steps.get()
            while step.batch.await_transfers and self.worker.transfers:
                self.inbox.end_transfer(self.worker.end_transfer())
            step.reply(Report(result=self.worker.execute(step.batch)))

    def step(self):
        while len(self.lane.in_flight) < 2 and (batches := self.scheduler.plan([self.lane])):
            self.steps += 1
            self.inbox._queue(batches, self.steps, self.replies)
        if not (self.lane.in_flight or self.worker.transfers or self.replies.qsize()):
            return False
        if self.worker.transfers and (self.steps % 4 == 0 or not self.lane.in_flight):
            self.inbox.end_transfer(self.worker.end_transfer())
        self.run_worker()
        self.scheduler.absorb([self.lane], self.replies.get())
        self.audit()
        return True

    def _publish(self, stretches):
        for progress in stretches:
            log = self.published.setdefault(progress.id, [])
            assert progress.offset <= len(log)
            assert all(new == old for new, old in zip(progress.tokens, log[progress.offset :], strict=False))
            log += progress.tokens[len(log) - progress.offset :]
            if self.reads_back:
                stored = Record.FromString(self.client.get(layout.REQUEST + progress.id)).log.tokens
                assert len(stored) >= progress.offset + len(progress.tokens), "Published before its commit."


@pytest.mark.parametrize("seed", range(40))
@on_a_loop
async def test_a_scheduler_may_die_between_execution_and_commit_under_eviction(seed, redis_url, client):
    rng = random.Random(seed)
    shape = limits(rng.randint(10, 24), tier_entries=0 if seed < 25 else rng.randint(10, 40))
    rig, requests = Succession(shape, redis_url, client), {}
    await rig.take_over()
    for event in range(250):
        chance = rng.random()
        if chance < 0.1:
            requests[f"r{event}"] = submit_random(rig, rng, f"r{event}").request
        elif chance < 0.25:
            await rig.term.committer.commit()
        elif chance < 0.29:
            await rig.take_over()
            for name, each in requests.items():
                rig.scheduler.submit(each, pack_ids(rig.published.get(name, [])))
        else:
            rig.step()
    rig.run()
    await rig.term.committer.commit()

    for name, each in requests.items():
        check_result(rig.scheduler.sequences[name])
        assert rig.published[name] == expected_output(each)
        rig.scheduler.release(name)
    await rig.term.committer.commit()
    if tier := rig.lane.tier:
        assert client.getdel(layout.TIER + TIER).rstrip(b"\0") == tier.record.rstrip(b"\0")
    assert set(client.keys()) <= {b"fourstroke:meta", b"fourstroke:lease", b"fourstroke:cached:paper/0"}
    await rig.store.close()


@on_a_loop
async def test_the_record_of_host_memory_outlasts_a_redis_and_a_scheduler(redis_url, client):
    rig = Succession(limits(blocks=12, budget=64, tier_entries=30), redis_url, client)
    await rig.take_over()
    for first in (0, 1):
        rig.submit(f"r{first}", list(range(first, first + 45)), 2)
        rig.run()
    await rig.term.committer.commit()
    assert 60_000 < client.pttl(layout.TIER + TIER) <= layout.TIER_LIFE_MS
    client.flushall()
    with pytest.raises(Stale):
        await rig.term.committer.commit()
    await rig.term.committer.commit()

    await rig.take_over()
    again = rig.submit("again", list(range(45)), 2)
    while rig.step():
        pass
    assert again.restored_tokens == 44 and output_of(again) == expected_output(again.request)
    await rig.store.close()


@on_a_loop
async def test_a_successor_finds_the_queue_the_logs_and_the_block_tables(redis_url, client):
    rig = Succession(limits(blocks=100, seqs=1, budget=64), redis_url, client)
    await rig.take_over()
    running, waiting = rig.submit("running", list(range(41)), 30), rig.submit("waiting", [7, 8], 2)
    for _ in range(10):
        rig.step()
    await rig.term.committer.commit()
    assert client.zrange(layout.QUEUE, 0, -1) == [b"running", b"waiting"]
    assert client.hgetall(layout.RUNNING) == {b"running": LANE.encode()}
    assert list(unpack_ids(client.get(layout.BLOCKS + "running"))) == running.allocation.blocks
    assert all(key.startswith(b"fourstroke:") and 0 < client.pttl(key) < 60_000 for key in client.scan_iter())

    await rig.take_over()
    assert rig.scheduler.sequences["running"].tokens == running.tokens
    assert not rig.step(), "Nothing runs until its gateway has said how far it got."
    rows = rig.worker.rows
    for sequence in (waiting, running):
        rig.scheduler.submit(sequence.request)
    rig.run()
    assert rig.worker.rows - rows == 20 + 50 % 4 + 3  # only a partly filled block is computed again
    await rig.store.close()


@on_a_loop
async def test_a_successor_shares_the_model_by_the_same_weights(redis_url, client):
    rig = Succession(limits(), redis_url, client)
    await rig.take_over()
    tenants = ["light"] * 9 + ["heavy"] * 9
    for n, tenant in enumerate(tenants):
        rig.submit(f"r{n}", [n, 1], 9, tenant=tenant, weight=3 if tenant == "heavy" else 1)
    await rig.term.committer.commit()
    await rig.take_over()
    for each in list(rig.scheduler.sequences.values()):
        rig.scheduler.submit(each.request)
    rig.step()
    assert [each.tenant for each in rig.lane.running] == ["light"] * 2 + ["heavy"] * 6
    await rig.store.close()


@on_a_loop
async def test_a_block_table_keeps_its_shape_when_another_kind_of_worker_joins(redis_url, client):
    rig = Succession(limits(blocks=100, budget=64), redis_url, client)
    await rig.take_over()
    running = rig.submit("running", list(range(41)), 30)
    rig.step()
    rig.term.committer.identity = Identity(protocol=1, block_size=8, block_overlap=1)
    await rig.term.committer.commit()
    await rig.take_over()
    assert len(rig.lane.pool.match(running.digests(rig.lane.shape))) == 10
    await rig.store.close()


@on_a_loop
async def test_a_successor_knows_the_requests_that_crashed_workers(redis_url, client):
    rig = Succession(limits(), redis_url, client)
    await rig.take_over()
    rig.scheduler.culprits.remember(request("first", [1, 2], 3))
    await rig.term.committer.commit()
    assert 0 < client.pttl(layout.CULPRITS) < 60_000
    for _ in range(2):
        await rig.take_over()
    assert rig.scheduler.culprits.seconds_left(request("retry", [1, 2], 3))
    await rig.store.close()


@on_a_loop
async def test_a_commit_does_not_grow_with_the_history_or_the_queue(redis_url, client):
    sizes = []
    for history, queued in [(20, 2), (2000, 500)]:
        rig = Succession(limits(blocks=600, seqs=1, budget=4000), redis_url, client)
        client.flushall()
        await rig.take_over()
        for number in range(queued):
            rig.submit(f"r{number}", [number % 50] * (history if number == 0 else 3), 9)
        rig.step()
        await rig.term.committer.commit()
        rig.step()
        sizes.append(len(repr(rig.term.committer._recorder.changes().commands)))
        await rig.store.close()
    assert sizes[1] < sizes[0] + 10 < 150


@on_a_loop
async def test_fences_rise_and_keep_an_old_leader_out(redis_url, client):
    store = RedisStore(redis_url)
    first = await store.acquire(0)
    assert await store.acquire(0) == 0
    await store.commit(Commit(whole=False), first, 1, renew=False)
    await store.release(first)
    second = await store.acquire(0)
    for whole in (False, True):
        with pytest.raises(Deposed):
            await store.commit(Commit(whole, [("SET", "fourstroke:x", 1)]), first, 2, renew=False)
    await store.release(first)
    assert client.exists("fourstroke:x", layout.LEASE) == 1

    client.flushall()
    with pytest.raises(Stale):
        await store.commit(Commit(whole=False), second, 1, renew=False)
    a_worker_s = second + 10**9
    assert first < second < a_worker_s < await store.acquire(a_worker_s)
    await store.close()


def test_a_worker_obeys_only_the_highest_fence():
    inbox = Inbox(limits())
    hold = iter([RunRequest(fence=5)])
    old = inbox.serve(hold)
    next(old)
    assert next(inbox.serve(iter([RunRequest(fence=6)]))).step == 0
    with pytest.raises(Fenced):
        next(old)
    with pytest.raises(Fenced):
        next(inbox.serve(iter([RunRequest(fence=5), RunRequest(step=1, batches=[{}])])))
    assert inbox.steps.empty()


@on_a_loop
async def test_past_maxmemory_admitted_requests_finish(redis_url, client):
    rig = Succession(limits(), redis_url, client)
    await rig.take_over()
    assert await rig.store.room() == float("inf")
    sequence = rig.submit("a", [1, 2, 3], 20)
    client.config_set("maxmemory", 1000)
    assert await rig.store.room() < 0
    while rig.step():
        await rig.term.committer.commit()
    assert rig.published["a"] == expected_output(sequence.request)
    await rig.store.close()


@on_a_loop
async def test_a_newer_layout_is_refused_and_left_alone(redis_url, client):
    client.hset(layout.META, "layout", layout.VERSION + 1)
    store = RedisStore(redis_url)
    with pytest.raises(StartupError, match="records in layout 2, and this fourstroke knows layout 1"):
        await store.look()
    assert client.keys() == [layout.META.encode()]
    await store.close()


def restore_sample(client):
    """The sample is what a release wrote. It is never regenerated."""
    for key, (kind, content) in json.loads(SAMPLE.read_text()).items():
        if kind == "string":
            client.set(key, base64.b64decode(content))
        elif kind == "hash":
            client.hset(key, mapping={name: base64.b64decode(value) for name, value in content.items()})
        else:
            client.zadd(key, content)


@on_a_loop
async def test_a_saved_record_in_layout_1_opens_whole(redis_url, client):
    restore_sample(client)
    rig = Succession(limits(blocks=40, seqs=1), redis_url, client)
    assert await rig.store.look() == (False, True)
    await rig.take_over()

    finished, running, waiting = sequences = list(rig.scheduler.sequences.values())
    assert [each.id for each in sequences] == ["finished", "running", "waiting"]
    assert finished.request == request("finished", range(9), 3, logprobs=0, prompt_logprobs=0)
    assert (finished.finish, len(finished.scores), len(finished.prompt_scores)) == (FINISH_LENGTH, 3, 8)
    assert running.request == request("running", range(18), 30, cache_salt="salt")
    assert (running.generated, running.finish, waiting.generated, waiting.priority_key[0]) == (6, 0, 0, 7)
    assert output_of(running) == expected_output(running.request)[:6]
    assert [len(rig.lane.pool.match(each.digests(rig.lane.shape))) for each in (finished, running)] == [2, 5]
    await rig.store.close()
