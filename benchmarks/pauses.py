"""The longest silence that any of sixteen streams sees, for each kind of failure.

python -m benchmarks.pauses [--runs 3]

The model is tiny, so the figures leave out loading weights and recomputing a lost cache.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster
from tests.support.server import running_server
from tests.support.streams import results, sixteen_bodies, start_streams

BODIES = sixteen_bodies(600)
MEMBERS = ("worker0", "worker1", "scheduler0", "scheduler1", "detok0", "detok1", "gateway0")
HELD_BACK = 2  # this stream is silent by design, while its stop string is half matched
SETTLE_SECONDS = 0.5


def longest_pause(url: str, failure: Callable[[], object]) -> float:
    time.sleep(SETTLE_SECONDS)
    streams = start_streams(url, BODIES)
    failure()
    results(streams)
    return float(max(stream.longest_pause for number, stream in enumerate(streams) if number != HELD_BACK))


def with_a_spare(folder: Path, runs: int) -> Iterator[tuple[str, list[float]]]:
    with Cluster(folder, *MEMBERS) as cluster:
        yield "nothing", [longest_pause(cluster.start_all().settle().url, lambda: None) for _ in range(runs)]
        for kind in ("worker", "scheduler", "detok"):
            for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
                pauses = []
                for _ in range(runs):
                    cluster.start_all().settle()
                    victim = cluster.leader() if kind == "scheduler" else f"{kind}0"
                    pauses.append(longest_pause(cluster.url, partial(cluster.signal, victim, number)))
                    cluster.signal(victim, signal.SIGKILL)
                yield f"{kind}, {number.name}, with a spare", pauses


def under_serve(folder: Path, runs: int) -> Iterator[tuple[str, list[float]]]:
    with running_server(folder) as server:
        for name in ("worker", "scheduler", "detok", "redis"):
            kills = (partial(os.kill, server.pids()[name], signal.SIGKILL) for _ in range(runs))
            yield f"{name}, SIGKILL, restarted by serve", [longest_pause(server.url, kill) for kill in kills]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    print("| Failure | Median, s | Longest, s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(scratch, num_hidden_layers=2)
        for setting in (with_a_spare, under_serve):
            for failure, pauses in setting(folder, runs):
                print(f"| {failure} | {statistics.median(pauses):.2f} | {max(pauses):.2f} |", flush=True)


if __name__ == "__main__":
    main()
