"""What a long prompt does to other streams, with the default --decode-pace and with it off.

python -m benchmarks.pace /tmp/glm-mini [--prompt-tokens 32768]

Exits 1 if a target is missed.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from benchmarks.servers import Server, processor, serving
from fourstroke.cli.bench.client import Client

MOST_GAP_RATIO = 0.25
MOST_FIRST_TOKEN_RATIO = 1.3
STREAM_PROMPT_TOKENS = 128
TOKENS_BEFORE = 32  # that each stream has had when the long prompt arrives


class Disturbance(NamedTuple):
    """In seconds."""

    longest_gap: float
    median_gap: float
    first_token: float


async def disturb(server: Server, streams: int, prompt_tokens: int) -> Disturbance:
    draw = partial(random.Random(0).choices, range(1000, 30000))
    arrivals: list[list[float]] = [[] for _ in range(streams)]

    def note(times: list[float]) -> None:
        times.append(time.perf_counter())

    async with Client(server.url, None) as client, asyncio.TaskGroup() as group:
        complete = partial(client.complete, await client.first_model())
        tasks = [
            group.create_task(complete(draw(k=STREAM_PROMPT_TOKENS), prompt_tokens, partial(note, times)))
            for times in arrivals
        ]
        while min(map(len, arrivals)) < TOKENS_BEFORE:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        reply = await complete(draw(k=prompt_tokens), 1, lambda: None)
        [answered_at] = reply.chunk_times
        while any(times[-1] < answered_at for times in arrivals):
            if any(task.done() for task in tasks):
                sys.exit("A stream ended before the prompt was read. Use a longer prompt.")
            await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
    gaps = [
        later - earlier
        for times in arrivals
        for earlier, later in pairwise(times)
        if later > reply.sent_at and earlier < answered_at
    ]
    return Disturbance(max(gaps), statistics.median(gaps), answered_at - reply.sent_at)


async def compare(servers: list[Server], arguments: argparse.Namespace) -> list[Disturbance]:
    runs = [disturb(server, arguments.streams, arguments.prompt_tokens) for server in servers]
    return await asyncio.gather(*runs) if arguments.at_once else [await run for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--prompt-tokens", type=int, default=32768)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--decode-pace", default="auto")
    parser.add_argument(
        "--at-once",
        action="store_true",
        help="measure both servers at the same time, so that a busy machine slows them alike",
    )
    arguments = parser.parse_args()
    flags = arguments.model, "--max-model-len", str(2 * arguments.prompt_tokens), "--decode-pace"
    with serving(*flags, "off") as unpaced, serving(*flags, arguments.decode_pace) as paced:
        off, on = asyncio.run(compare([unpaced, paced], arguments))
    print(f"{processor()}, load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    print(f"| Seconds | off | {arguments.decode_pace} | Ratio |\n|---|---|---|---|")
    for name, before, after in zip(Disturbance._fields, off, on, strict=True):
        print(f"| {name.replace('_', ' ')} | {before:.2f} | {after:.2f} | {after / before:.2f} |")
    sys.exit(
        on.longest_gap > MOST_GAP_RATIO * off.longest_gap
        or on.first_token > MOST_FIRST_TOKEN_RATIO * off.first_token
    )


if __name__ == "__main__":
    main()
