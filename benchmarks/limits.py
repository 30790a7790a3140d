"""How near the worker comes to the machine's limits, and how its steps grow with the context."""

import argparse
import math
import random
import statistics
import threading
import time
from collections.abc import Callable

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.peers import spread
from benchmarks.servers import Server, processor, serving
from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.engine import EngineConfig, make_engine_config
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.runner.startup import start_runner

RUNS, DECODE_STEPS = 5, 20
SHORT, LONG = 4096, 65536
PROBE_BYTES = 2 << 30  # well past any processor's cache


def bytes_per_token(engine_config: EngineConfig) -> float:
    """The BF16 weights that one token reads while its context is within the indexer's top-k."""
    config = engine_config.config
    unread = (".wq_b.", ".weights_proj.") + (() if config.tied_embeddings else (".embed_tokens.",))
    chosen = config.experts.chosen / config.experts.count if config.experts else 1
    return sum(
        2 * math.prod(shape) * (chosen if ".experts." in name else 1)
        for name, shape in engine_config.tensors.items()
        if not any(part in name for part in unread)
    )


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def bandwidth(probe: torch.Tensor) -> float:
    """Bytes per second of the fastest of several plain reads, on all cores."""
    rows = probe.view(-1, 4096)
    reads = probe.sum, probe.max, lambda: rows @ rows[0]
    return probe.nbytes / min(seconds_of(read) for read in reads for _ in range(3))


def idle_and_model_seconds(server: Server) -> tuple[float, float]:
    families = text_string_to_metric_families(server.read("/metrics") or "")
    values = {(each.name, each.labels.get("stage")): each.value for one in families for each in one.samples}
    idle = values["fourstroke_worker_idle_seconds_total", None]
    return idle, values["fourstroke_stage_seconds_sum", "model"]


def served(model: str, engine_config: EngineConfig) -> None:
    probe, limits, shares = torch.ones(PROBE_BYTES // 4), [], []
    with serving(model) as server:
        for run in range(RUNS):
            limits.append(bandwidth(probe))
            gap = server.measure("single", run)["itl_p50_ms"] / 1000
            shares.append(100 * bytes_per_token(engine_config) / gap / limits[-1])
        server.measure("batch", 0)
        idle, busy = idle_and_model_seconds(server)
    print(f"| Memory bandwidth, GB/s | {spread([each / 1e9 for each in limits], 1)} |")
    print(f"| 16-bit weights that one stream gets through, % of that | {spread(shares, 0)} |")
    print(f"| The worker waits for work, % of the time | {100 * idle / (idle + busy):.1f} |", flush=True)


class LongRequest:
    """One real prefill of SHORT tokens, whose cache entries are copied to fill LONG."""

    def __init__(self, checkpoint: Checkpoint, settings: WorkerSettings) -> None:
        self.runner, limits = start_runner(checkpoint, settings)
        self.chunk, size = limits.max_num_batched_tokens, limits.block_size
        self.prompt = random.Random(0).choices(range(1000, 30000), k=LONG)
        self.blocks = list(range((LONG + DECODE_STEPS) // size + 1))
        self.resume(SHORT, 0)
        for _ in range(SHORT // self.chunk):
            self.step(self.chunk)
        targets = self.blocks[SHORT // size :]
        sources = [block % (SHORT // size) for block in targets]
        self.runner.execute(Batch(copy_sources=sources, copy_targets=targets))

    def resume(self, length: int, computed: int) -> None:
        request = Request(prompt=pack_ids(self.prompt[:length]), max_tokens=DECODE_STEPS + 1)
        arrival = Arrival(request=request, computed_tokens=computed, blocks=self.blocks)
        self.runner.execute(Batch(vacated_slots=list(self.runner.input_batch.requests), arrivals=[arrival]))

    def step(self, rows: int) -> float:
        return seconds_of(lambda: self.runner.execute(Batch(slots=[0], counts=[rows])))

    def decode_seconds(self, context: int) -> float:
        self.resume(context, context - 1)
        return statistics.median(self.step(1) for _ in range(DECODE_STEPS))

    def prefill_growth(self, context: int) -> int:
        """The most resident bytes that the last chunk of a prompt adds."""
        self.resume(context, context - self.chunk)
        process, step = psutil.Process(), threading.Thread(target=self.step, args=(self.chunk,))
        before = most = process.memory_info().rss
        step.start()
        while step.is_alive():
            most = max(most, process.memory_info().rss)
            time.sleep(0.002)
        return most - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder that mini_glm.py wrote")
    model = parser.parse_args().model
    settings = WorkerSettings(model=model, attention_backend="cpu")
    checkpoint = Checkpoint.open(settings)
    engine_config = make_engine_config(checkpoint, settings)
    print(f"{processor()}\n\n| Measure | Median (range) |\n|---|---|")
    served(model, engine_config)
    request = LongRequest(checkpoint, settings)
    ratios = [request.decode_seconds(LONG) / request.decode_seconds(SHORT) for _ in range(RUNS)]
    print(f"| A decode step at {LONG:,} tokens over one at {SHORT:,} | {spread(ratios, 2)} |")
    print(f"| MiB that index scores may take | {engine_config.step.score_budget >> 20} |")
    for context in (SHORT, LONG):
        growth = request.prefill_growth(context) >> 20
        print(f"| MiB that a prefill step at {context:,} tokens adds | {growth} |")


if __name__ == "__main__":
    main()
