"""Under `serve`, each child is killed, suspended and frozen under sixteen streams."""

import os
import signal
import time

import pytest
import redis

from tests.support.metrics import Metrics
from tests.support.server import eventually, is_ready, running_server
from tests.support.streams import CLIENT, Stream, results, start_streams

HANG_TIMEOUT = 10


@pytest.fixture(scope="module")
def server(folder):
    with running_server(folder, "--num-gpu-blocks-override", 2048, "--hang-timeout", HANG_TIMEOUT) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_left_behind(server):
    yield
    server.wait_until_ready()
    client = redis.Redis.from_url(server.redis_url)
    eventually(
        lambda: not client.keys("fourstroke:re*") + client.keys("fourstroke:[bq]*"), 20, "the keys to go"
    )
    eventually(lambda: Metrics(server.url)("fourstroke_open_requests") == 0, 20, "all requests to go")
    eventually(lambda: Metrics(server.url)("vllm:kv_cache_usage_perc") == 0, 20, "all blocks to be freed")


@pytest.mark.parametrize("name", ["worker", "scheduler", "detok", "redis"])
def test_streams_go_on_after_a_kill(server, bodies, undisturbed, name):
    before, pids = Metrics(server.url), server.pids()
    streams = start_streams(server.url, bodies)
    os.kill(pids[name], signal.SIGKILL)
    latecomer = Stream(server.url, bodies[-1])
    assert results([*streams, latecomer]) == [*undisturbed, undisturbed[-1]]

    assert {other for other, pid in server.pids().items() if pid != pids[other]} == {name}
    after = Metrics(server.url)
    assert (
        after("fourstroke_recoveries_total", lost=name) - before("fourstroke_recoveries_total", lost=name)
        >= 18
    )
    tokens = sum(int(answer["usage"].split()[0]) for answer in [*undisturbed, undisturbed[-1]])
    assert after("vllm:generation_tokens_total") - before("vllm:generation_tokens_total") == tokens


@pytest.mark.parametrize("name", ["worker", "scheduler", "detok", "redis", "gateway"])
def test_streams_go_on_after_a_suspension(server, bodies, undisturbed, name):
    pids, client = server.pids(), redis.Redis.from_url(server.redis_url)
    streams = start_streams(server.url, bodies)
    os.kill(pids[name], signal.SIGSTOP)
    try:
        eventually(lambda: not is_ready(server.url), HANG_TIMEOUT, "readiness to fail")
        if name == "gateway":
            eventually(lambda: not client.exists("fourstroke:queue"), HANG_TIMEOUT, "its requests to go")
    finally:
        os.kill(pids[name], signal.SIGCONT)
    assert results(streams) == undisturbed
    assert server.pids() == pids


@pytest.mark.parametrize(
    "name", ["worker", *(pytest.param(n, marks=pytest.mark.slow) for n in ("scheduler", "detok", "redis"))]
)
def test_a_child_that_stays_frozen_is_replaced(server, bodies, undisturbed, name):
    streams, pid = start_streams(server.url, bodies), server.pids()[name]
    os.kill(pid, signal.SIGSTOP)
    assert results(streams) == undisturbed
    assert server.pids()[name] != pid


def test_a_killed_gateway_s_requests_are_aborted(server, bodies, undisturbed):
    endless = [body | {"max_tokens": 3500} if body.get("ignore_eos") else body for body in bodies]
    streams, client = start_streams(server.url, endless), redis.Redis.from_url(server.redis_url)
    steps = Metrics(server.url)("fourstroke_stage_seconds_count", stage="model")
    assert client.hlen("fourstroke:running") == 18
    os.kill(server.pids()["gateway"], signal.SIGKILL)
    eventually(lambda: not client.exists("fourstroke:running", "fourstroke:queue"))
    for stream in streams:
        stream.join()
    assert all(stream.error for stream in streams if not stream.done) and not streams[-1].done
    server.wait_until_ready()
    assert Metrics(server.url)("fourstroke_stage_seconds_count", stage="model") - steps < 1000
    assert Stream(server.url, bodies[0]).result() == undisturbed[0]


def test_a_new_scheduler_keeps_the_worker_s_cache(server):
    body = {"prompt": [n % 251 for n in range(1000)], "max_tokens": 1}

    def cached_tokens():
        return CLIENT.post(f"{server.url}/v1/completions", json=body).json()["usage"][
            "prompt_tokens_details"
        ]["cached_tokens"]

    assert cached_tokens() == 0
    os.kill(server.pids()["scheduler"], signal.SIGKILL)
    assert cached_tokens() == 992
    os.kill(server.pids()["redis"], signal.SIGKILL)  # it comes back empty, and the scheduler fills it again
    assert cached_tokens() == 992
    os.kill(server.pids()["scheduler"], signal.SIGKILL)
    assert cached_tokens() == 992
    os.kill(server.pids()["worker"], signal.SIGKILL)
    assert cached_tokens() == 0


def test_everything_but_the_gateway_may_die_at_once(server, bodies, undisturbed):
    streams = start_streams(server.url, bodies)
    for name, pid in server.pids().items():
        if name != "gateway":
            os.kill(pid, signal.SIGKILL)
    assert results(streams) == undisturbed


@pytest.mark.slow
def test_repeated_kills_from_outside_fail_nobody(server, bodies, undisturbed):
    streams = start_streams(server.url, bodies)
    for _ in range(8):
        os.kill(server.pids()["worker"], signal.SIGKILL)
        eventually(lambda: not is_ready(server.url))
        server.wait_until_ready()
        time.sleep(0.1)  # the supervisor has to see it ready too, or it gives up
    assert results(streams) == undisturbed
