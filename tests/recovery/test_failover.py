"""A managed Redis fails over behind one address, and the old primary lives on as a replica."""

import httpx2
import pytest

from tests.scheduler.conftest import answers
from tests.support.cluster import Cluster
from tests.support.failover import OneAddress
from tests.support.server import eventually
from tests.support.streams import results, start_streams


@pytest.mark.slow
def test_streams_and_stored_responses_go_on(folder, bodies, undisturbed):
    with Cluster(None) as first, Cluster(None) as second:
        for server in (first, second):
            server.start_all()
            eventually(lambda server=server: answers(server.redis))
        members = "worker0", "scheduler0", "detok0", "gateway0"
        with (
            OneAddress(first, second) as address,
            Cluster(folder, *members, redis_url=address.url) as cluster,
        ):
            cluster.start_all().settle()

            def respond(**fields):
                body = {"input": "Hi", "max_output_tokens": 2, **fields}
                return (
                    httpx2.post(f"{cluster.url}/v1/responses", json=body, timeout=60)
                    .raise_for_status()
                    .json()
                )

            earlier = respond()
            streams = start_streams(cluster.url, bodies)
            address.fail_over()
            assert results(streams) == undisturbed
            later = respond(previous_response_id=earlier["id"])
            assert later["store"] and second.redis.keys(f"*{later['id']}*")
