import pytest
import redis

from tests.support.cluster import Cluster
from tests.support.server import eventually


def answers(client):
    try:
        return client.ping()
    except redis.ConnectionError:
        return False


@pytest.fixture(scope="package")
def redis_only():
    with Cluster(None).start_all() as cluster:
        eventually(lambda: answers(cluster.redis))
        yield cluster


@pytest.fixture
def client(redis_only):
    client = redis_only.redis
    client.flushall()
    client.config_set("maxmemory", 0)
    return client


@pytest.fixture
def redis_url(redis_only, client):
    return redis_only.settings["redis_url"]
