"""What the services cost around the model, measured with a worker that computes nothing."""

import argparse
import json
import random
import statistics
import sys
import time
from collections import deque
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import empty_worker
from benchmarks.peers import spread
from benchmarks.servers import processor
from fourstroke.cli.bench import BenchSettings, measure
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.store.recorder import JournalRecorder
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Batch
from tests.support.cluster import Cluster
from tests.support.streams import CLIENT

STREAMS, STEP_SECONDS, OUTPUT_TOKENS = 256, 0.025, 400
HISTORY_TOKENS, TURN_TOKENS = 100_000, 500
TURNS = 9  # each is one short request, and so varies more than the other measures
PROSE = Path(__file__).parents[1] / "tests/worker/gpl-3.0.txt"


def start(cluster: Cluster, step_seconds: float) -> None:
    cluster.start("worker0", [sys.executable, "-m", empty_worker.__name__, str(step_seconds)])
    cluster.start_all().settle()


def pace(cluster: Cluster, seed: int) -> float:
    """The streams' tokens per second, over what the worker's steps alone would give."""
    load = BenchSettings(
        url=cluster.url, num_prompts=STREAMS, input_len=16, output_len=OUTPUT_TOKENS, seed=seed
    )
    [result] = measure(load)
    return float(result["output_tok_s"]) * STEP_SECONDS / STREAMS


def step_cost(waiting: int, history: int, running: int = 8, steps: int = 2000) -> float:
    """The scheduler's seconds to plan a step, absorb it, and make its Redis commands."""
    scheduler, limits = Scheduler(), empty_worker.describe(vocab_size=256)
    limits.max_num_seqs = running
    lane, recorder = scheduler.add_lane("empty/0", limits, 0, []), JournalRecorder(scheduler)
    for number in range(running + waiting):
        prompt = bytes(4 * (history if number < running else 100))
        scheduler.submit(
            Request(id=str(number), prompt=prompt, max_tokens=10 * steps, cache_salt=str(number))
        )
    in_flight: deque[Batch] = deque()
    uncomputed: dict[int, int] = {}
    costs = []
    for step in range(1, 200 + steps):
        result = empty_worker.execute(in_flight.popleft(), uncomputed) if in_flight else None
        started = time.perf_counter()
        if result:
            lane.absorb(step, result)
        while len(in_flight) < 2 and (batches := scheduler.plan([lane])):
            in_flight += batches
        recorder.changes()
        costs.append(time.perf_counter() - started)
    return statistics.mean(costs[-steps:])


def turn_cost(cluster: Cluster, tokenizer: Tokenizer, seed: int) -> float:
    """An agent's next turn, up to its first token, over tokenizing its conversation afresh."""
    rng, words = random.Random(seed), PROSE.read_text().split()
    texts = [
        " ".join(rng.choices(words, k=TURN_TOKENS * 5 // 6)) for _ in range(HISTORY_TOKENS // TURN_TOKENS)
    ]
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)
    ]
    seconds = 0.0
    for added in range(2):
        messages.append({"role": "user", "content": " ".join(rng.choices(words, k=85))})
        body = json.dumps({"messages": messages, "max_tokens": 1})
        started = time.perf_counter()
        usage = (
            CLIENT.post(f"{cluster.url}/v1/chat/completions", content=body).raise_for_status().json()["usage"]
        )
        seconds = time.perf_counter() - started
        if added and usage["prompt_tokens_details"]["cached_tokens"] < 0.99 * usage["prompt_tokens"]:
            sys.exit(f"The conversation was not cached: {usage}")
        time.sleep(0.5)  # a tool runs
    started = time.perf_counter()
    tokenizer.encode("".join(message["content"] for message in messages))
    return seconds / (time.perf_counter() - started)


def show(name: str, ratios: list[float]) -> None:
    print(f"| {name} | {spread(ratios, 2)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config, a tokenizer and a chat template")
    model, runs = Path(parser.parse_args().model), range(3)
    print(f"{processor()}\n\n| Ratio | Median (range) |\n|---|---|")
    show("Step cost, 10,000 waiting over 100", [step_cost(10_000, 1000) / step_cost(100, 1000) for _ in runs])
    show(
        "Step cost, history of 100,000 over 1,000",
        [step_cost(100, 100_000) / step_cost(100, 1000) for _ in runs],
    )
    with Cluster(model, "worker0", "scheduler0", "detok0", "gateway0") as cluster:
        start(cluster, STEP_SECONDS)
        show(f"Pace of {STREAMS} streams over the worker's", [pace(cluster, seed) for seed in runs])
    with Cluster(model, "worker0", "scheduler0", "detok0", "gateway0") as cluster:
        start(cluster, 0)
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        show(
            "An agent's turn over tokenizing afresh",
            [turn_cost(cluster, tokenizer, seed) for seed in range(TURNS)],
        )


if __name__ == "__main__":
    main()
