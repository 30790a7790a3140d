import pytest

from tests.scheduler.conftest import answers
from tests.support.cluster import Cluster
from tests.support.disks import restore_old_volume
from tests.support.server import eventually


@pytest.fixture
def cluster():
    """It begins with what the last release wrote. Uncompressed, a rewritten file can be searched."""
    with Cluster(None, redis_flags=["--appendonly", "yes", "--rdbcompression", "no"]) as cluster:
        restore_old_volume(cluster.scratch)
        cluster.start_all()
        eventually(lambda: answers(cluster.redis))
        yield cluster
