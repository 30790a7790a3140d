"""What one request may load of stored responses."""

import pytest

from fourstroke.gateway.api.responses.body import InputTokensBody
from fourstroke.gateway.api.responses.fetching import fetch_input
from fourstroke.gateway.api.responses.ids import item_id
from fourstroke.gateway.engine.reply import new_id
from fourstroke.gateway.memory import MemoryBudget
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import CONTAINER_WEIGHT
from fourstroke.gateway.response_store import History
from fourstroke.gateway.response_store.allowance import TURN_BYTES, LoadAllowance
from fourstroke.gateway.response_store.turns import StoredTurn
from fourstroke.gateway.settings import GatewaySettings
from tests.gateway.response_store.talk import asynchronous, opened

LIMIT = LoadAllowance(GatewaySettings()).bytes_left
LONG = {"content": "x" * (LIMIT * 2 // 5)}  # two fit, and three do not
INTRICATE = {
    "arguments": [[]] * (GatewaySettings.max_json_values // 5 // (CONTAINER_WEIGHT + 1))
}  # the same, by its values


@pytest.fixture
def cluster(cluster):
    cluster.redis.config_set("appendonly", "no")
    return cluster


async def put(store, fields, after=None):
    """A response whose one input has these fields. Returns its id, its input's and its output's."""
    response_id = new_id("resp_")
    asked, answer = (item_id("message", response_id, side, 0) for side in ("input", "output"))
    turn = StoredTurn(
        [{"id": asked, "role": "user", **fields}], [{"id": answer, "role": "assistant", "content": "Yes."}]
    )
    assert await store.save({"id": response_id}, after and History(after, []), turn)
    return response_id, asked, answer


async def fetch(store, previous=None, items=(), **settings):
    body = InputTokensBody(previous_response_id=previous, input=[{"id": each} for each in items])
    return await fetch_input(store, body, GatewaySettings(**settings))


async def refusal(store, previous=None, items=(), **settings):
    with pytest.raises(ApiError) as caught:
        await fetch(store, previous, items, **settings)
    assert caught.value.status == 413
    return caught.value.message


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "flag"), [(LONG, "max_body_bytes"), (INTRICATE, "max_json_values")])
@asynchronous
async def test_a_chain_and_references_and_their_repeats_share_one_limit(cluster, fields, flag):
    async with opened(cluster) as store:
        made = [await put(store, fields)]
        for _ in range(2):
            made.append(await put(store, fields, made[-1][0]))
        ids, inputs, outputs = zip(*made, strict=True)
        assert len((await fetch(store, ids[1], **{flag: 1000})).history.turns) == 2
        assert len((await fetch(store, None, inputs[:2])).referred) == 2
        assert len((await fetch(store, None, inputs[:1] * 2)).referred) == 1
        for previous, items in [(ids[2], ()), (None, inputs), (ids[1], inputs[:1]), (None, inputs[:1] * 3)]:
            assert "--" + flag.replace("_", "-") in await refusal(store, previous, items)
        assert (
            len((await fetch(store, ids[2], **{flag: 2 * getattr(GatewaySettings, flag)})).history.turns) == 3
        )

        # An output is read without the input that it answered.
        assert [item.content for item in (await fetch(store, ids[1], outputs)).items] == ["Yes."] * 3


@asynchronous
async def test_references_stay_within_a_lowered_limit_on_a_body(cluster):
    async with opened(cluster) as store:
        _, asked, _ = await put(store, {"content": "x" * 600})
        assert await fetch(store, None, [asked], max_body_bytes=1000)
        assert "exceed 1000 bytes" in await refusal(store, None, [asked] * 2, max_body_bytes=1000)


@asynchronous
async def test_what_is_loaded_counts_towards_the_memory_of_all_requests(cluster):
    budget = MemoryBudget(10**6, is_shared=False)
    async with opened(cluster) as store:
        previous, asked, _ = await put(store, {"content": "x" * 150_000})
        for loading in ((previous, ()), (None, [asked])):
            with budget.charging(""):
                await fetch(store, *loading)
                with budget.charging(""), pytest.raises(ApiError, match="--max-held-bytes"):
                    await fetch(store, *loading)


@asynchronous
async def test_a_chain_of_tiny_responses_ends_too_and_is_not_sent_to_be_refused(cluster):
    async with opened(cluster) as store:
        last = None
        for _ in range(100):
            last, *_ = await put(store, {"content": ""}, last)
        allowance = LoadAllowance(GatewaySettings())
        allowance.bytes_left = 100 * TURN_BYTES
        before = cluster.redis.info("stats")["total_net_output_bytes"]
        with pytest.raises(ApiError, match="more for each response"):
            await store.history(last, allowance)
        assert cluster.redis.info("stats")["total_net_output_bytes"] - before < 10_000
        assert len((await store.history(last)).turns) == 100
