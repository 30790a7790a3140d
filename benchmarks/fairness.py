"""A tenant's time to first token beside another's full batch, without a queue and with a long one.

python -m benchmarks.fairness /tmp/glm-mini [--queued 1000]

Exits 1 if the queue more than doubles the median.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import Server, processor, serving
from fourstroke.cli.bench.client import Client
from fourstroke.common.open_files import raise_open_files_limit

MOST_RATIO = 2
PROMPT_TOKENS = 64
BATCH_OUTPUT_TOKENS = 64, 256  # the least and the most, so that requests end at different times
KEYS = "".join(f'[[keys]]\nname = "{name}"\nkey = "{name}-benchmark-key"\n' for name in ("batch", "agent"))


def open_requests(server: Server) -> float:
    families = text_string_to_metric_families(server.read("/metrics") or "")
    counted = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    return sum(sample.value for family in families if family.name in counted for sample in family.samples)


async def first_tokens(server: Server, batch_requests: int, probes: int, seed: int) -> list[float]:
    """The agent's seconds, while the batch tenant replaces each of its requests as it ends."""
    rng = random.Random(seed)
    draw = partial(rng.choices, range(1000, 30000), k=PROMPT_TOKENS)
    ended, seconds = asyncio.Event(), []
    async with (
        Client(server.url, "batch-benchmark-key") as batch,
        Client(server.url, "agent-benchmark-key") as agent,
        asyncio.TaskGroup() as group,
    ):
        model = await agent.first_model()

        async def keep_asking() -> None:
            while True:
                await batch.complete(model, draw(), rng.randint(*BATCH_OUTPUT_TOKENS), lambda: None)
                ended.set()

        tasks = [group.create_task(keep_asking()) for _ in range(batch_requests)]
        await ended.wait()
        while await asyncio.to_thread(open_requests, server) < 0.99 * batch_requests - 1:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for _ in range(probes):
            await asyncio.sleep(rng.uniform(0.2, 0.6))
            reply = await agent.complete(model, draw(), 1, lambda: None)
            seconds.append(reply.chunk_times[0] - reply.sent_at)
        for task in tasks:
            task.cancel()
    while await asyncio.to_thread(open_requests, server):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--queued", type=int, default=1000)
    parser.add_argument("--max-num-seqs", type=int, default=16)
    parser.add_argument("--probes", type=int, default=15, help="in each round")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    raise_open_files_limit()
    slots, seconds = arguments.max_num_seqs, {0: list[float](), arguments.queued: list[float]()}
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys.toml")).write_text(KEYS)
        flags = "--api-keys-file", str(keys), "--max-num-seqs", str(slots), "--max-model-len", "4096"
        with serving(arguments.model, *flags) as server:
            for seed, queued in enumerate([*seconds] * arguments.rounds):
                seconds[queued] += asyncio.run(first_tokens(server, slots + queued, arguments.probes, seed))
    print(f"{processor()}, load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    print(f"| Seconds to first token | No queue | {arguments.queued:,} queued | Ratio |\n|---|---|---|---|")
    for name, measure in (("median", statistics.median), ("longest", max)):
        without, beside = (measure(each) for each in seconds.values())
        print(f"| {name} | {without:.2f} | {beside:.2f} | {beside / without:.2f} |")
    without, beside = map(statistics.median, seconds.values())
    sys.exit(beside > MOST_RATIO * without)


if __name__ == "__main__":
    main()
