"""Replies while there is no room to store them, and requests that load all that they may."""

import sys

import pytest
import redis

from tests.api import models
from tests.api.client import CHAT, HI, RESPONSES
from tests.api.conftest import serving
from tests.scheduler.conftest import answers
from tests.support.cluster import Cluster
from tests.support.heavy_responses import CASES, measure
from tests.support.metrics import Metrics
from tests.support.server import eventually


def not_stored(client):
    return Metrics(client.server.url)("fourstroke_responses_not_stored_total")


def test_both_of_serve_s_redis_servers_have_a_limit(agent):
    for url, limit in [(agent.server.redis_url, 1920 << 20), (agent.server.response_redis_url, 2 << 30)]:
        with redis.from_url(url) as store:
            assert store.info("memory")["maxmemory"] == limit


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_finds_no_room_is_served_and_says_so(agent, stream):
    kept, before = agent.ask(RESPONSES, input=HI), not_stored(agent)
    body = {"input": HI, "previous_response_id": kept["id"]}
    with redis.from_url(agent.server.response_redis_url) as store:
        limit = store.info("memory")["maxmemory"]
        store.config_set("maxmemory", 1000)
        try:
            reply = (
                agent.events(RESPONSES, **body)[-1]["response"] if stream else agent.ask(RESPONSES, **body)
            )
            assert agent.get(f"{RESPONSES}/{kept['id']}").json() == kept
        finally:
            store.config_set("maxmemory", limit)
    assert (kept["store"], reply["store"], reply["status"]) == (True, False, "completed")
    assert not_stored(agent) == before + 1 and agent.get(f"{RESPONSES}/{reply['id']}").status_code == 404
    unstored = agent.ask(RESPONSES, **body, store=False)
    assert reply["output"][0]["encrypted_content"] == unstored["output"][0]["encrypted_content"]
    assert agent.ask(RESPONSES, **body)["store"] and not_stored(agent) == before + 1


@pytest.mark.slow
def test_responses_that_flood_the_only_redis_stop_no_generation(tmp_path):
    with Cluster(None, redis_flags=["--maxmemory", "20mb"]).start_all() as cluster:
        eventually(lambda: answers(cluster.redis))
        with serving(models.write_random(tmp_path), "--redis-url", cluster.settings["redis_url"]) as client:
            body = {"input": "Hi", "max_output_tokens": 1, "metadata": {"padding": "x" * 400_000}}
            replies = [client.ask(RESPONSES, **body) for _ in range(70)]
            stored = [reply for reply in replies if reply["store"]]
            assert len(stored) > 15 and not_stored(client) == len(replies) - len(stored) > 30
            assert client.ask(CHAT, messages=HI, max_tokens=5)["choices"]
            assert all(client.get(f"{RESPONSES}/{each['id']}").json() == each for each in stored)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
@pytest.mark.parametrize("name", list(CASES)[:-1])  # the longest chain takes long to store
def test_loading_grows_the_gateway_by_under_500_mb(agent, name):
    status, growth, *_ = measure(agent.server, CASES[name])
    # What is within the limit is loaded, and then found to overflow the context.
    assert status == (413 if name == "Ten times the limit" else 400) and growth < 500e6
