"""Several of each service, with nobody to restart them."""

import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.server import eventually
from tests.support.streams import Stream, results, start_streams

MEMBERS = [f"{kind}{number}" for kind in ("worker", "scheduler", "detok", "gateway") for number in (0, 1)]


@pytest.fixture(scope="module")
def running(folder):
    with Cluster(folder, *MEMBERS, rpc_secret="open sesame") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    return running.start_all().settle()


def fence_of(cluster):
    return int(cluster.redis.hget("fourstroke:meta", "fence"))


def test_gateways_share_the_workers_and_count_each_request_once(cluster, bodies, undisturbed):
    urls = [f"http://{cluster.address(name)}" for name in cluster.all("gateway")]
    assert results([Stream(urls[n % 2], body) for n, body in enumerate(bodies)]) == undisturbed
    assert cluster.metrics("gateway")("vllm:request_success_total") == 18
    for name, stage in [
        ("worker0", "model"),
        ("worker1", "model"),
        ("detok0", "decode"),
        ("detok1", "decode"),
    ]:
        assert cluster.metrics(name)("fourstroke_stage_seconds_count", stage=stage) > 0
    assert sorted(map(cluster.health, cluster.all("scheduler"))) == [False, True]


def test_another_of_its_kind_takes_over_from_each_that_is_killed(cluster, bodies, undisturbed):
    streams = start_streams(cluster.url, bodies)
    for name in ("worker1", "detok0", cluster.leader()):
        cluster.signal(name, signal.SIGKILL)
    assert results(streams) == undisturbed


def test_a_paused_scheduler_is_fenced_off(cluster, bodies, undisturbed):
    old, fence = cluster.leader(), fence_of(cluster)
    streams = start_streams(cluster.url, bodies)
    cluster.signal(old, signal.SIGSTOP)
    eventually(lambda: fence_of(cluster) > fence)
    fence = fence_of(cluster)
    cluster.signal(old, signal.SIGCONT)
    assert results(streams) == undisturbed
    eventually(lambda: "Another scheduler has taken over" in cluster.log(old))
    assert fence_of(cluster) == fence and cluster.leader() != old


def test_a_standby_lets_the_leader_refill_an_empty_redis(cluster, bodies, undisturbed):
    fence = fence_of(cluster)
    streams = start_streams(cluster.url, bodies)
    cluster.signal("redis", signal.SIGKILL)
    eventually(lambda: not any(map(cluster.health, cluster.all("scheduler"))))
    cluster.start("redis")
    assert results(streams) == undisturbed
    assert fence_of(cluster) == fence


def test_redis_may_come_back_with_its_last_commits_missing(cluster, bodies, undisturbed):
    streams = start_streams(cluster.url, bodies)
    cluster.redis.save()
    seen = len(streams[-1].arrivals)
    eventually(lambda: len(streams[-1].arrivals) > seen + 5)
    for name in ("redis", cluster.leader()):  # the standby finds less in Redis than clients were sent
        cluster.signal(name, signal.SIGKILL)
    cluster.start("redis")
    assert results(streams) == undisturbed
    (cluster.scratch / "dump.rdb").unlink()
    eventually(lambda: not cluster.redis.keys("fourstroke:request:*"))


@pytest.mark.slow
def test_a_rolling_replacement_under_load_reloads_no_weights(cluster, bodies, undisturbed):
    workers = [cluster.processes[name].pid for name in cluster.all("worker")]
    for name in ["scheduler0", "scheduler1", "detok0", "detok1", "gateway0"]:
        streams = start_streams(cluster.url, bodies)
        assert cluster.signal(name, signal.SIGTERM) == 0
        cluster.start(name)
        assert results(streams) == undisturbed
        cluster.settle()
    assert workers == [cluster.processes[name].pid for name in cluster.all("worker")]
