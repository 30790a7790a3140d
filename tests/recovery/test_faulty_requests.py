"""These requests make a real worker fail."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fourstroke.scheduler.policy.sequence import CRASHES_BEFORE_FAILURE
from tests.recovery import faulty_worker
from tests.support.cluster import Cluster
from tests.support.server import eventually, is_ready
from tests.support.streams import CLIENT, results, start_streams

FAULTY = [sys.executable, faulty_worker.__file__]


@pytest.fixture
def cluster(folder):
    with (
        Cluster(folder, "worker0", "scheduler0", "detok0", "gateway0") as cluster,
        ThreadPoolExecutor() as cluster.pool,
    ):
        yield cluster
        cluster.processes["gateway0"].kill()


def send(cluster, first_token):
    body = {"prompt": [first_token, 1, 2], "max_tokens": 2}
    return cluster.pool.submit(CLIENT.post, f"{cluster.url}/v1/completions", json=body)


@pytest.mark.slow
def test_a_request_that_keeps_killing_workers_fails_and_its_neighbours_finish(cluster, bodies, undisturbed):
    cluster.start("worker0", FAULTY)
    streams = start_streams(cluster.start_all().settle().url, bodies)
    poison, crashes = send(cluster, faulty_worker.OUT_OF_MEMORY), 0
    while not poison.done():
        eventually(lambda: poison.done() or cluster.processes["worker0"].poll() is not None)
        cluster.processes["worker0"].wait(60)
        crashes += 1
        cluster.start("worker0", FAULTY)
        eventually(lambda: poison.done() or cluster.health("worker0") is not None)
    assert results(streams) == undisturbed
    assert crashes == CRASHES_BEFORE_FAILURE
    assert poison.result().status_code == 500
    assert "crashed on this request" in poison.result().json()["error"]["message"]

    for _ in ("this scheduler", "the next"):
        retry = send(cluster, faulty_worker.OUT_OF_MEMORY).result()
        assert retry.status_code == 400 and "crashed on this same request" in retry.text
        assert send(cluster, 1).result().status_code == 200
        cluster.signal("scheduler0", signal.SIGKILL)
        cluster.start("scheduler0")


@pytest.mark.parametrize(
    "fault", [faulty_worker.HANG_WITH_GIL, pytest.param(faulty_worker.HANG, marks=pytest.mark.slow)]
)
def test_a_hung_worker_ends_itself_and_clients_hear_of_it(cluster, fault):
    cluster.start("worker0", FAULTY, step_timeout=1)
    cluster.start("gateway0", recovery_timeout=2)
    cluster.start_all().settle()
    body = {"prompt": [fault, 1, 2], "max_tokens": 2, "stream": True}
    reply = CLIENT.post(f"{cluster.url}/v1/completions", json=body)
    assert reply.status_code == 200
    assert "did not recover in 2 seconds. No worker is in reach." in reply.text
    assert cluster.processes["worker0"].wait(60) == 1 and not is_ready(cluster.url)

    refusal = send(cluster, 1).result()
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    cluster.start_all().settle()
    assert send(cluster, 1).result().status_code == 200


@pytest.mark.slow
def test_loading_counts_as_progress(cluster, bodies, undisturbed):
    cluster.start("gateway0", recovery_timeout=8)
    streams = start_streams(cluster.start_all().settle().url, bodies)
    cluster.signal("worker0", signal.SIGKILL)
    cluster.start("worker0", [*FAULTY, "12"])
    eventually(lambda: "loading the model" in CLIENT.get(f"{cluster.url}/ready").text)
    assert cluster.health("worker0") is False
    assert results(streams) == undisturbed
    assert max(stream.longest_pause for stream in streams[3:]) > 12
