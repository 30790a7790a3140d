"""Real workers are replaced under load by ones with other flags, or with other weights."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster
from tests.support.server import eventually
from tests.support.streams import CLIENT, Stream, results
from tests.worker.runner.spec_decode.drafting import speculative, write_with_draft

pytestmark = pytest.mark.slow

MEMBERS = ("worker0", "worker1", "scheduler0", "detok0", "gateway0")
TOKENS = 3000


def start_with_one_worker(cluster):
    for name in cluster.names:
        if name != "worker1":
            cluster.start(name)
    eventually(lambda: cluster._is_up("gateway0"), 500)


def long_streams(cluster, count):
    body = {
        "messages": [{"role": "user", "content": "Hello. " * 9}],
        "ignore_eos": True,
        "max_tokens": TOKENS,
    }
    streams = [Stream(cluster.url, body | {"seed": seed}) for seed in range(count)]
    eventually(lambda: all(len(stream.arrivals) > 2 for stream in streams))
    return streams


def await_groups(cluster, count):
    eventually(lambda: cluster.health("scheduler0") is not None)
    eventually(lambda: cluster.metrics("scheduler")("fourstroke_worker_groups") == count, 500)


def restart_scheduler(cluster, with_redis=False):
    names = ["scheduler0", "redis"] if with_redis else ["scheduler0"]
    for name in names:
        cluster.signal(name, signal.SIGKILL)
    for name in names:
        cluster.start(name)


@pytest.mark.parametrize(
    ("flags", "exact"),
    [
        ({"speculative_config": speculative("mtp", 3), "block_size": 32}, True),
        ({"kv_cache_dtype": "fp8", "dtype": "float32", "tensor_parallel_size": 2}, False),
    ],
    ids=["mtp and block size", "formats and layout"],
)
def test_other_flags_fail_no_request(tmp_path, flags, exact):
    with Cluster(write_with_draft(tmp_path, damping=0.2), *MEMBERS) as cluster:
        start_with_one_worker(cluster)
        undisturbed = results(long_streams(cluster, 4)) if exact else None
        cluster.start("worker1", **flags)
        await_groups(cluster, 2)
        streams = long_streams(cluster, 4)
        assert len(set(cluster.redis.hvals("fourstroke:running"))) == 2
        restart_scheduler(cluster)
        await_groups(cluster, 2)
        assert not any(stream.done for stream in streams)
        cluster.signal("worker0", signal.SIGTERM)
        answers = results(streams)
    assert all(answer["usage"].startswith(f"{TOKENS} ") for answer in answers)
    assert not exact or answers == undisturbed


@pytest.mark.parametrize("lost", ["worker", "scheduler", "scheduler and redis"])
def test_new_weights_fail_only_the_answers_that_have_begun(folder, tmp_path, lost):
    def complete():
        body = {"prompt": "Hello", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        return CLIENT.post(f"{cluster.url}/v1/completions", json=body).json()["choices"][0]["text"]

    with Cluster(folder, *MEMBERS, max_num_seqs=2) as cluster, ThreadPoolExecutor() as pool:
        start_with_one_worker(cluster)
        old_text = complete()
        cluster.start("worker1", model=write_checkpoint(tmp_path, seed=1, num_hidden_layers=2))
        eventually(lambda: "in its model weights" in cluster.log("scheduler0"), 500)
        begun, waiting = long_streams(cluster, 2), [pool.submit(complete) for _ in range(5)]
        eventually(lambda: cluster.redis.zcard("fourstroke:queue") == 7)
        if lost != "worker":
            cluster.signal("scheduler0", signal.SIGSTOP)
        cluster.signal("worker0", signal.SIGKILL)
        if lost != "worker":
            restart_scheduler(cluster, with_redis="redis" in lost)
        assert {each.result() for each in waiting} == {complete()} != {old_text}
        for stream in begun:
            stream.join()
            assert "weights were replaced" in stream.error


def test_a_new_scheduler_keeps_to_the_weights_that_answers_began_with(folder, tmp_path):
    with Cluster(folder, *MEMBERS) as cluster:
        start_with_one_worker(cluster)
        cluster.start("worker1", model=write_checkpoint(tmp_path, seed=1, num_hidden_layers=2))
        eventually(lambda: "in its model weights" in cluster.log("scheduler0"), 500)
        streams = long_streams(cluster, 2)
        for _ in range(3):
            restart_scheduler(cluster)
            await_groups(cluster, 1)
        results(streams)
