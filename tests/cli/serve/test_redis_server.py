"""The limits of the Redis servers that `serve` runs."""

import subprocess
import tempfile
from pathlib import Path

import pytest
import redis

from fourstroke.cli.serve import redis_server
from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.tokens import pack_ids
from tests.scheduler.conftest import answers
from tests.support.server import eventually


@pytest.mark.parametrize(("requests", "tokens"), [(4, 1 << 21), (2000, 2000)])
def test_a_full_queue_fits_below_the_mark_where_the_scheduler_refuses(requests, tokens):
    settings = ServeSettings(
        max_queued_requests=requests, max_queued_tokens=tokens, max_expanded_bytes=4 << 20
    )
    limit = redis_server.maxmemory_for_records(settings)
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "redis")
        server = subprocess.Popen(redis_server.command(redis_server.find_or_install(), socket, False, limit))
        try:
            client = redis.from_url(redis_server.url(socket))
            eventually(lambda: answers(client))
            writes = client.pipeline(transaction=False)
            for number in range(requests):
                writes.set(number, pack_ids([1] * (tokens // requests)))
                writes.append(number, pack_ids([1] * 4096))
            writes.execute()
            memory = client.info("memory")
        finally:
            server.kill()
            server.wait()
    assert memory["maxmemory"] == limit and 0.2 * limit < memory["used_memory"] < 0.8 * limit


@pytest.mark.parametrize(("budget", "limit"), [(None, 2 << 30), (1000, 2 << 30), (5 << 30, 10 << 30)])
def test_the_redis_of_responses_has_twice_their_budget(budget, limit):
    assert redis_server.maxmemory_for_responses(ServeSettings(max_response_store_bytes=budget)) == limit
