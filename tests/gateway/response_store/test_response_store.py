"""Stored responses in a real Redis that keeps an append-only file."""

import asyncio
import random
import signal

import pytest
from openai.types.responses import ResponseItemList

from fourstroke.common.redis_client import MOST_CONNECTIONS
from fourstroke.gateway.api.responses.listing import PageQuery, list_input
from fourstroke.gateway.engine.reply import new_id
from fourstroke.gateway.owners import Tenant, current_tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import dump_json, parse_json
from fourstroke.gateway.protocol.request import FunctionCall, Message
from tests.gateway.response_store.talk import (
    OLD,
    asynchronous,
    messages,
    new_keys,
    opened,
    said,
    say,
    turn,
    until,
)
from tests.scheduler.conftest import answers
from tests.support.cluster import Cluster
from tests.support.disks import OLD_RESPONSES, on_disk
from tests.support.server import eventually


@pytest.mark.parametrize("seed", range(3))
@asynchronous
async def test_whatever_is_deleted_the_rest_is_whole_and_nothing_else_is_kept(cluster, seed):
    rng, client, living = random.Random(seed), cluster.redis, {}
    async with opened(cluster) as store:
        for step in range(150):
            chosen = rng.choice([None, *living])
            if chosen and rng.random() < 0.45:
                assert await store.delete(chosen)
                assert not await store.delete(chosen) and await store.response(chosen) is None
                with pytest.raises(ApiError, match="was not found"):
                    await store.history(chosen)
                del living[chosen]
            else:
                living[await say(store, str(step), chosen)] = [*living.get(chosen, ()), str(step)]
            needed = {text for texts in living.values() for text in texts}
            assert len(client.keys("fourstroke:v2:turn:*")) == len(needed)
        assert all(client.ttl(key) > 0 for key in new_keys(cluster))
        for response_id, texts in living.items():
            assert await said(store, response_id) == texts
            await store.delete(response_id)
    assert client.keys("fourstroke:v2:*:*") == []
    assert {*client.zrange("fourstroke:v2:deadlines", 0, -1)} == {*client.keys("fourstroke:v1:*")}


@asynchronous
async def test_a_response_outlives_an_ancestor_that_expires(cluster):
    async with opened(cluster) as store:
        child = await say(store, "second", root := await say(store, "first"))
        cluster.redis.pexpireat(f"fourstroke:v2:response:{root}", 1)
        assert await store.response(root) is None
        assert await said(store, await say(store, "third", child)) == ["first", "second", "third"]


@asynchronous
async def test_a_gateway_with_a_shorter_life_cuts_no_other_branch_short(cluster):
    async with opened(cluster) as store, opened(cluster, response_ttl=1) as hasty:
        lasting = await say(store, "lasting", root := await say(store, "root"))
        brief = await say(hasty, "brief", root)
        await until(lambda: not cluster.redis.keys(f"*{brief}"))
        assert await said(store, lasting) == ["root", "lasting"]


@pytest.mark.parametrize("fate", ["deleted", "expired"])
@asynchronous
async def test_an_answer_whose_parent_goes_meanwhile_keeps_its_history(cluster, fate):
    async with opened(cluster, response_ttl=1) as hasty, opened(cluster) as store:
        history = await hasty.history(parent := await say(hasty, "first"))
        if fate == "deleted":
            await store.delete(parent)
        await until(lambda: not cluster.redis.keys("fourstroke:v2:*:*"))
        await store.save(response := {"id": new_id("resp_")}, history, turn("second"))
        assert await said(store, response["id"]) == ["first", "second"]


@asynchronous
async def test_a_chain_grows_linearly_in_memory_and_on_the_disk(cluster):
    client, last, sizes = cluster.redis, None, []
    async with opened(cluster, response_ttl=10**6) as store:
        for _ in range(2):
            for _ in range(150):
                last = await say(store, "Go on.", last)
            memory = sum(map(client.memory_usage, client.keys("fourstroke:v2:*:*")))
            sizes.append((memory, len(on_disk(cluster.scratch / "appendonlydir"))))
        assert len(await said(store, last)) == 300
    (memory, disk), (later_memory, later_disk) = sizes
    assert later_memory < min(2.1 * memory, 300 * 1000) and later_disk < 3 * disk


@asynchronous
async def test_only_its_owner_finds_a_response_and_one_without_an_owner_is_open(cluster):
    async with opened(cluster) as store:
        unowned = await say(store, "open")
        current_tenant.set(Tenant(owner="first"))
        private = await say(store, "private", unowned)
        for stranger in ("second", ""):
            current_tenant.set(Tenant(owner=stranger))
            assert await store.response(private) is None and not await store.delete(private)
            with pytest.raises(ApiError, match="was not found"):
                await store.history(private)
            assert await said(store, unowned) == ["open"]
        current_tenant.set(Tenant(owner="first"))
        assert await said(store, private) == ["open", "private"]


@pytest.fixture(params=["the same Redis", "the same Redis by another URL", "a new Redis"])
def home(request, cluster):
    """Where responses are stored from now on."""
    if request.param == "a new Redis":
        with Cluster(None).start_all() as new:
            eventually(lambda: answers(new.redis))
            yield new, new.settings["redis_url"]
    else:
        yield cluster, None if request.param == "the same Redis" else cluster.settings["redis_url"] + "/0"


@pytest.mark.parametrize("deleted", [(), ("root",), ("middle", "root")])
@asynchronous
async def test_responses_of_format_v1_open_whole(cluster, home, deleted):
    holder, url = home
    kept = {name: response for name, response in OLD_RESPONSES.items() if name not in (*deleted, "deleted")}

    async def readable():
        return {name: parse_json(found) for name in OLD if (found := await store.response(OLD[name]))}

    current_tenant.set(Tenant(owner="anyone"))
    async with (
        opened(cluster, response_redis_url=url) as store,
        opened(cluster, response_redis_url=url) as other,
    ):
        assert await store.response(new_id("resp_")) is None and not holder.redis.keys("fourstroke:v2:*:*")
        assert (await readable())["root"] == OLD_RESPONSES["root"]
        for name in deleted:
            assert await store.delete(OLD[name])
        history, branch = await asyncio.gather(store.history(OLD["leaf"]), said(other, OLD["branch"]))
        answer = Message("assistant", "\ufffd" * 4)
        expected = [
            *(Message("user", "The root says Grüße."), answer),
            Message("assistant", calls=[FunctionCall("c1", "read_file", {"path": "a.txt"})]),
            *(Message("tool", "The middle holds a call.", call_id="c1"), answer),
            *(Message("user", "The leaf ends it."), answer),
        ]
        assert dump_json(messages(history)) == dump_json(expected)
        listed = list_input(history, PageQuery())
        assert len({item.id for item in ResponseItemList.model_validate(listed).data}) == len(expected) - 1
        assert branch == ["The root says Grüße.", "The branch forks."]
        assert await said(store, await say(store, "New.", OLD["branch"])) == [*branch, "New."]
        assert await readable() == kept
        with pytest.raises(ApiError, match="continues one that is no longer stored"):
            await store.history(OLD["orphan"])
    assert all(holder.redis.ttl(key) > 0 for key in new_keys(holder))
    assert not cluster.redis.keys("fourstroke:v1:*") + holder.redis.keys("fourstroke:v1:*")


@asynchronous
async def test_what_is_deleted_or_expired_leaves_the_disk_and_the_rest_survives_a_kill(cluster):
    def disk():
        return on_disk(cluster.scratch / "appendonlydir")

    assert b"This one was deleted" in disk() and b"fourstroke:request:" in disk()
    async with (
        opened(cluster, response_purge_interval=0.05) as store,
        opened(cluster, response_ttl=1) as hasty,
    ):
        await until(lambda: b"This one was deleted" not in disk() and b"fourstroke:request:" not in disk())
        child = await say(store, "the child", parent := await say(store, "the parent"))
        kept = await say(store, "the survivor")
        assert b"the parent" in disk() and b"the child" in disk()
        await store.delete(parent)
        await store.delete(child)
        await until(lambda: b"the parent" not in disk() and b"the child" not in disk())
        await say(hasty, "the expiring")
        await until(lambda: b"the expiring" not in disk())

        cluster.signal("redis", signal.SIGKILL)
        waiting = asyncio.create_task(said(store, kept))
        await asyncio.sleep(0)
        cluster.start("redis")
        assert await waiting == ["the survivor"]
        assert parse_json(await store.response(OLD["leaf"])) == OLD_RESPONSES["leaf"]


@asynchronous
async def test_more_callers_than_connections_wait_their_turn(cluster):
    async with opened(cluster) as store:
        first = await say(store, "first")
        heirs = await asyncio.gather(*(say(store, f"heir {n}", first) for n in range(4 * MOST_CONNECTIONS)))
        assert await said(store, heirs[-1]) == ["first", f"heir {len(heirs) - 1}"]
        assert cluster.redis.info("clients")["connected_clients"] <= MOST_CONNECTIONS + 1
