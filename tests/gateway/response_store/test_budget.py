"""What stored responses may take in a real Redis."""

import asyncio
import random

import pytest

from fourstroke.common.metrics import REGISTRY
from fourstroke.gateway.protocol.jsontext import parse_json
from fourstroke.gateway.response_store import records
from fourstroke.scheduler.store.redis_store import RedisStore
from tests.gateway.response_store.talk import OLD, asynchronous, new_keys, opened, said, say, until
from tests.support.disks import OLD_RESPONSES

SIZES, DEADLINES = "fourstroke:v2:sizes", "fourstroke:v2:deadlines"
PAGE = "x" * 20_000
MB = 10**6


@pytest.fixture
def empty(cluster):
    cluster.redis.flushall()
    return cluster


def counted(cluster):
    return int(cluster.redis.hget(SIZES, "total") or 0)


def taken(cluster):
    client = cluster.redis
    return sum(client.memory_usage(key, samples=0) for key in client.keys("fourstroke:v[12]:*"))


def not_stored():
    return REGISTRY.get_sample_value("fourstroke_responses_not_stored_total")


async def fill(store, text=PAGE):
    ids = []
    while response_id := await say(store, text):
        ids.append(response_id)
        assert len(ids) < 5000, "It never fills."
    return ids


@asynchronous
async def test_gateways_share_one_budget_and_what_is_stored_stays(empty):
    before = not_stored()
    async with (
        opened(empty, max_response_store_bytes=MB) as first,
        opened(empty, max_response_store_bytes=MB) as second,
    ):
        ids = await asyncio.gather(*(say(store, PAGE) for store in (first, second) * 60))
        kept = list(filter(None, ids))
        assert 0.8 * MB < taken(empty) <= counted(empty) <= MB
        assert not_stored() - before == len(ids) - len(kept) > 0
        assert await say(first, PAGE, kept[0]) is None
        assert [await said(second, each) for each in kept] == [[PAGE]] * len(kept)

        await first.delete(kept[0])
        assert len(await fill(second)) == 1


@asynchronous
async def test_expiry_makes_room_even_if_that_takes_several_batches(empty):
    async with (
        opened(empty, response_ttl=1) as hasty,
        opened(empty, max_response_store_bytes=MB) as store,
    ):
        lasting = await say(store, "lasting")
        assert all(await asyncio.gather(*(say(hasty, "brief") for _ in range(300))))
        await until(lambda: len(empty.redis.keys("fourstroke:v2:*:*")) == 2)
        assert await say(store, "x" * 900_000) and await said(store, lasting) == ["lasting"]


@asynchronous
async def test_what_is_renewed_or_still_needed_still_counts(empty):
    async with opened(empty, response_ttl=1) as hasty, opened(empty) as store:
        renewed, deleted, brief = [await say(hasty, PAGE) for _ in range(3)]
        await store.history(renewed)
        await say(store, "child", deleted)
        await store.delete(deleted)
        await until(lambda: not empty.redis.keys(f"*{brief}"))
        await say(store, "later")
    assert 2 * len(PAGE) < taken(empty) <= counted(empty) < 3 * len(PAGE)


@pytest.mark.parametrize("seed", range(2))
@asynchronous
async def test_the_count_covers_what_redis_takes_whatever_is_stored_and_deleted(empty, seed):
    rng, client, living = random.Random(seed), empty.redis, []
    async with opened(empty) as store:
        for _ in range(150):
            if living and rng.random() < 0.4:
                await store.delete(living.pop(rng.randrange(len(living))))
            else:
                living.append(
                    await say(store, "x" * int(10 ** rng.uniform(0, 5)), rng.choice([None, *living]))
                )
            sizes = client.hgetall(SIZES)
            assert int(sizes.pop(b"total", 0)) == sum(map(int, sizes.values()))
            assert set(sizes) == set(client.zrange(DEADLINES, 0, -1))
            assert set(sizes) == {*client.keys("*:v2:response:*"), *client.keys("*:v2:turn:*")}
        assert taken(empty) <= counted(empty)
        for response_id in living:
            await store.delete(response_id)
    assert new_keys(empty) == []


@asynchronous
async def test_the_count_covers_a_chain_of_tiny_responses(empty):
    last = None
    async with opened(empty) as store:
        for _ in range(150):
            last = await say(store, "x" * 65, last)
    assert taken(empty) <= counted(empty)


@asynchronous
async def test_format_v1_counts_once_and_opens_though_it_is_over_the_budget(cluster):
    old = taken(cluster)
    async with (
        opened(cluster, max_response_store_bytes=old) as store,
        opened(cluster, max_response_store_bytes=old) as other,
    ):
        assert await say(store, "New.") is None and await say(other, "New.") is None
        assert old <= counted(cluster) < 2 * old
        assert parse_json(await store.response(OLD["leaf"])) == OLD_RESPONSES["leaf"]
        assert await said(store, OLD["branch"]) == ["The root says Grüße.", "The branch forks."]
        assert taken(cluster) <= counted(cluster)
        for response_id in OLD.values():
            await store.delete(response_id)
        assert counted(cluster) == 0 and await say(store, "New.")


@asynchronous
async def test_what_an_old_gateway_stores_during_an_upgrade_counts_too(cluster, monkeypatch):
    monkeypatch.setattr(records, "_RECOUNT_SECONDS", 0.01)
    async with opened(cluster) as store:
        await say(store, "New.")
        before = counted(cluster)
        cluster.redis.hset("fourstroke:v1:response:resp_" + "0" * 32, "response", PAGE)
        await until(lambda: counted(cluster) > before + len(PAGE))


@pytest.mark.parametrize(
    ("budget", "foreign", "least", "most"),
    [(None, 0, 0.45, 0.5), (10**12, 0, 0.45, 0.6), (None, 12 * MB, 0.1, 0.3)],
    ids=["by default", "with a budget above maxmemory", "beside other data"],
)
@asynchronous
async def test_in_a_shared_redis_the_scheduler_keeps_its_room(empty, budget, foreign, least, most):
    empty.redis.set("foreign", b"x" * foreign)
    empty.redis.config_set("maxmemory", limit := 40 * MB)
    scheduler = RedisStore(empty.settings["redis_url"])
    async with opened(empty, max_response_store_bytes=budget) as store:
        assert await say(store, "x" * (limit // 5)) is None
        await fill(store, PAGE * 10)
    assert least * limit < counted(empty) <= most * limit
    assert await scheduler.room() > 0.18 * limit
    await scheduler.close()


@asynchronous
async def test_without_a_maxmemory_or_leave_to_ask_for_it_the_budget_is_a_gibibyte(empty):
    async with opened(empty) as store:
        for rule in ("+info", "-info"):
            empty.redis.execute_command("ACL", "SETUSER", "default", rule)
            await say(store, "first")
            empty.redis.hset(SIZES, "total", 2**30 - 30_000)
            assert len(await fill(store)) == 1


@asynchronous
async def test_a_redis_that_is_out_of_reach_is_counted_too(empty, monkeypatch):
    monkeypatch.setattr(records, "PATIENCE_SECONDS", 0.1)
    before = not_stored()
    async with opened(empty, redis_url=f"unix://{empty.scratch}/absent") as store:
        assert await say(store, "Hello") is None
    assert not_stored() == before + 1
