"""Kills a random process again and again under load, then looks for anything lost or leaked.

python -m tests.recovery.soak --kills 100
"""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter

from tests.recovery import slow_copies
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster, kind_of
from tests.support.server import eventually
from tests.support.streams import CLIENT, Stream, results, sixteen_bodies

MEMBERS = ["worker0", "worker1", "scheduler0", "scheduler1", "detok0", "detok1", "gateway0", "gateway1"]
BLOCKS = 96  # too few for the load, so blocks are evicted and requests preempted all the time
TIER_GIB = 0.0008  # more than the cache, and too little for all answers, so copies never cease
MEMORY_GROWTH = 32 << 20  # allocators keep some of their peak


class Clients:
    """Each sends one request after another, and hangs up on a quarter of them."""

    def __init__(self, cluster, bodies, expected, rng):
        self.outcomes = Counter()
        self.faults = []
        self.gateway_kills = Counter()
        self._cluster, self._cases = cluster, list(zip(bodies, expected, strict=True))
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(random.Random(rng.random()),), daemon=True)
            for _ in bodies
        ]
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _run(self, rng):
        while not self._stopping.is_set():
            gateway, (body, expected) = rng.choice(self._cluster.all("gateway")), rng.choice(self._cases)
            kills = self.gateway_kills[gateway]  # odd while it is down
            if kills % 2:
                time.sleep(0.01)
                continue
            hang_up_after = rng.randint(1, 20) if rng.random() < 0.25 else None
            stream = Stream(f"http://{self._cluster.address(gateway)}", body, hang_up_after)
            stream.join()
            self.outcomes[self._judge(stream, expected, self.gateway_kills[gateway] != kills)] += 1

    def _judge(self, stream, expected, lost_its_gateway):
        if stream.done and not stream.error and stream.answer == expected:
            return "exact"
        is_prefix = all(expected.get(part, "").startswith(text) for part, text in stream.answer.items())
        if is_prefix and not stream.done and not stream.error:
            return "hung up"
        if is_prefix and lost_its_gateway and not isinstance(stream.error, str):
            return "lost its gateway"
        self.faults.append((stream.error, dict(stream.answer), expected))
        return "wrong"


def vitals(cluster, metric):
    return {name: cluster.metrics(name)(metric) for name in MEMBERS}


def start(cluster, name):
    (sign := cluster.scratch / f"{name}.copying").unlink(missing_ok=True)
    cluster.start(name, [sys.executable, slow_copies.__file__, sign] if kind_of(name) == "worker" else None)


def await_a_copy(signs):
    """False if none has begun within two seconds, as during a recovery."""
    deadline = time.monotonic() + 2
    while signs and time.monotonic() < deadline:
        if any(sign.exists() for sign in signs):
            return True
        time.sleep(0.002)
    return False


def copies(cluster, gateways):
    """What they have counted since they started."""
    metrics = cluster.metrics(gateways)
    return {
        "loads": int(metrics("vllm:kv_offload_load_size_count")),
        "blocks lost from host memory": int(metrics("fourstroke_kv_offload_lost_blocks_total")),
    }


def rest(cluster):
    """Wait until nothing is held anywhere."""
    eventually(
        lambda: not any(vitals(cluster, "fourstroke_open_requests").values()), 30, "requests to be forgotten"
    )
    eventually(lambda: cluster.metrics("gateway")("vllm:kv_cache_usage_perc") == 0, 30, "blocks to be freed")


def check_for_leaks(cluster, tasks, memory):
    rest(cluster)
    keys = list(cluster.redis.scan_iter())
    kinds = {key.split(b":")[1] for key in keys}
    assert kinds <= {b"meta", b"lease", b"cached", b"tier"}, f"Keys are left: {keys}"
    assert all(cluster.redis.ttl(key) != -1 for key in keys)
    whole_cache = {"prompt": [1] * (16 * BLOCKS - 1), "max_tokens": 1}
    assert CLIENT.post(f"{cluster.url}/v1/completions", json=whole_cache).is_success

    def grown(metric, before, allowed):
        most = {
            kind: max(value for name, value in before.items() if kind_of(name) == kind)
            for kind in map(kind_of, before)
        }
        return {
            name: value - most[kind_of(name)]
            for name, value in vitals(cluster, metric).items()
            if value > most[kind_of(name)] + allowed
        }

    with contextlib.suppress(AssertionError):  # idle connections take a moment to close
        eventually(lambda: not grown("fourstroke_tasks", tasks, 0), 15)
    assert not (leaks := grown("fourstroke_tasks", tasks, 0)), f"Tasks are left: {leaks}"
    assert not (leaks := grown("process_resident_memory_bytes", memory, MEMORY_GROWTH)), (
        f"Memory grew: {leaks}"
    )


def soak(folder, kills, seed, report=lambda line: None):
    rng, bodies = random.Random(seed), sixteen_bodies(120)
    with Cluster(folder, *MEMBERS, num_gpu_blocks_override=BLOCKS, log_requests=False) as cluster:
        cluster.settings |= {"kv_offloading_size": TIER_GIB, "kv_offloading_path": cluster.scratch}
        for name in cluster.names:
            start(cluster, name)
        cluster.settle()
        urls = [f"http://{cluster.address(name)}" for name in cluster.all("gateway")]
        expected = results([Stream(urls[number % 2], body) for number, body in enumerate(bodies)])
        rest(cluster)
        tasks, memory = vitals(cluster, "fourstroke_tasks"), vitals(cluster, "process_resident_memory_bytes")

        clients = Clients(cluster, bodies, expected, rng)
        for kill in range(kills):
            time.sleep(rng.uniform(0.1, 1.5))
            victim = rng.choice(cluster.names)
            if kind_of(victim) == "gateway":
                clients.outcomes.update(copies(cluster, victim))
            signs = [
                cluster.scratch / f"{name}.copying"
                for name in cluster.all("worker")
                if victim in (name, *cluster.all("scheduler"))
            ]
            clients.outcomes["kills during copies"] += await_a_copy(signs)
            clients.gateway_kills[victim] += 1
            cluster.signal(victim, signal.SIGKILL)
            start(cluster, victim)
            if kind_of(victim) == "gateway" or rng.random() < 0.7:  # else the next kill falls in the recovery
                cluster.settle()
            clients.gateway_kills[victim] += 1
            report(f"{kill + 1:>4} {victim:<10} {dict(clients.outcomes)}")
            assert not clients.faults, clients.faults[0]
        cluster.settle()
        clients.stop()
        clients.outcomes.update(copies(cluster, "gateway"))
        assert not clients.faults, clients.faults[0]
        check_for_leaks(cluster, tasks, memory)
        assert len(list(cluster.scratch.glob("fourstroke-*"))) == len(cluster.all("worker"))
    return clients.outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    flags = parser.parse_args()
    print(f"Seed {flags.seed}")
    with tempfile.TemporaryDirectory() as folder:
        outcomes = soak(write_checkpoint(folder, num_hidden_layers=2), flags.kills, flags.seed, print)
    print(f"Nothing was lost, repeated or leaked. Streams: {dict(outcomes)}")


if __name__ == "__main__":
    main()
