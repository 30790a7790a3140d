"""Two gateways' quotas in one real Redis."""

import asyncio
import contextlib
import signal

import pytest

from fourstroke.gateway.owners import Tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants import quotas
from fourstroke.gateway.tenants.quotas import Quotas
from fourstroke.gateway.tenants.standing import Standing
from tests.gateway.response_store.test_response_store import asynchronous
from tests.scheduler.conftest import answers
from tests.support.cluster import Cluster
from tests.support.server import eventually


@pytest.fixture
def cluster():
    with Cluster(None) as cluster:
        cluster.start_all()
        eventually(lambda: answers(cluster.redis))
        yield cluster


@contextlib.asynccontextmanager
async def gateways(cluster, **settings):
    settings = GatewaySettings(redis_url=cluster.settings["redis_url"], api_keys_file="keys", **settings)
    first, second = Quotas(settings), Quotas(settings)
    async with first.connected(), second.connected():
        yield first, second


async def use(gateway, tenant, prompt=1, cached=0, output=0):
    lease = await gateway.admit(tenant, prompt)
    lease.count_prompt(prompt, cached)
    lease.count_output(output)
    await gateway.settle(lease)


async def refusal(gateway, tenant, status=429):
    with pytest.raises(ApiError) as refused:
        await gateway.admit(tenant, 1)
    assert refused.value.status == status
    return refused.value.message


def let_pass(cluster, tenant, seconds):
    cluster.redis.hincrbyfloat(quotas.PREFIX + tenant.owner, "at", -seconds)


@asynchronous
async def test_a_burst_over_two_gateways_gets_exactly_its_requests_and_time_forgives(cluster):
    tenant = Tenant("a", "a", requests_per_minute=3)
    async with gateways(cluster) as both:
        ends = await asyncio.gather(*(use(each, tenant) for each in both * 20), return_exceptions=True)
        assert ends.count(None) == 3
        await use(both[0], Tenant("b", "b", requests_per_minute=3))
        let_pass(cluster, tenant, 20)
        await use(both[1], tenant)
        assert "a has reached its requests_per_minute of 3" in await refusal(both[0], tenant)


@asynchronous
async def test_cached_tokens_are_free_and_a_debt_is_paid_off(cluster):
    tenant = Tenant("a", "a", tokens_per_minute=100)
    async with gateways(cluster) as (first, second):
        for gateway in (first, second) * 4:
            await use(gateway, tenant, prompt=10_000, cached=9_990)
        await use(first, tenant, output=400)
        assert "tokens_per_minute of 100" in await refusal(second, tenant)
        let_pass(cluster, tenant, 120)
        await refusal(second, tenant)
        let_pass(cluster, tenant, 120)
        await use(second, tenant)


@pytest.mark.parametrize("cached", [0, 1000])
@asynchronous
async def test_a_request_behind_an_unread_prompt_learns_first_whether_that_was_cached(cluster, cached):
    tenant = Tenant("a", "a", tokens_per_minute=100)
    async with gateways(cluster) as (first, second):
        lease = await first.admit(tenant, 1000)
        behind = asyncio.create_task(second.admit(tenant, 1000))
        await asyncio.sleep(0.2)
        assert not behind.done()
        lease.count_prompt(1000, cached)
        await asyncio.wait([behind])
        assert (behind.exception() is None) == bool(cached)


@asynchronous
async def test_open_requests_count_until_they_end_or_their_gateway_dies(cluster, monkeypatch):
    monkeypatch.setattr(quotas, "LIFE_SECONDS", 1)
    tenant = Tenant("a", "a", max_concurrent_requests=2)
    async with gateways(cluster) as (first, second):
        async with gateways(cluster) as (dying, _):
            lease, _ = await first.admit(tenant, 1), await dying.admit(tenant, 1)
            await asyncio.sleep(2.2)
            assert "max_concurrent_requests of 2" in await refusal(second, tenant)
            await first.settle(lease)
            await second.admit(tenant, 1)
            await refusal(first, tenant)
        await asyncio.sleep(2.2)
        await first.admit(tenant, 1)


@asynchronous
async def test_without_redis_a_quota_is_not_waived_and_afterwards_open_requests_still_count(cluster):
    tenant = Tenant("a", "a", max_concurrent_requests=1)
    async with gateways(cluster, recovery_timeout=0.3) as (first, second):
        await first.admit(tenant, 1)
        cluster.signal("redis", signal.SIGKILL)
        assert "out of reach" in await refusal(second, tenant, 503)
        await use(second, Tenant("free", "free"))
        cluster.start_all()
        await asyncio.to_thread(eventually, lambda: answers(cluster.redis) and cluster.redis.keys())
        await asyncio.to_thread(
            eventually, lambda: b"1 1 " in b"".join(cluster.redis.hvals(quotas.PREFIX + "a"))
        )
        second = Quotas(GatewaySettings(redis_url=cluster.settings["redis_url"], api_keys_file="keys"))
        async with second.connected():
            await refusal(second, tenant)


def test_the_wait_is_for_the_limit_that_takes_longest():
    tenant = Tenant("a", requests_per_minute=60, tokens_per_minute=600)
    headers = Standing(tenant, "requests_per_minute", requests=60, tokens=694).headers
    assert (headers["retry-after"], headers["retry-after-ms"]) == ("10", "9501")
    assert (headers["x-ratelimit-remaining-tokens"], headers["x-ratelimit-reset-tokens"]) == ("0", "69.400s")
    assert "retry-after" not in Standing(tenant, "", 1, 0).headers
