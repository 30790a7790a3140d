"""The cpu kernels against the reference ones through HTTP, and the memory of a whole server.

Both servers stay up, and take turns at the `single` workload. Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys

import psutil

from benchmarks.servers import Server, processor, serving
from fourstroke.cli.bench.workloads import STANDARD, WARM_UP
from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings, integer
from fourstroke.worker.config.architectures import find_architecture
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.memory import cache_bytes_per_token

LEAST_SPEED_UP = 2.0
WEIGHT_ALLOWANCE, OTHER_BYTES = 1.3, 1.2e9


def tokens_per_second(server: Server, seed: int) -> float:
    return float(server.measure("single", seed)["output_tok_s"])


def memory_limit(checkpoint: Checkpoint, runs: int) -> float:
    """Finished requests stay in the prefix cache, so every token that was sent or made is in use."""
    config = find_architecture(checkpoint.config).read_config(checkpoint.config)
    tokens = runs * sum(
        load.requests * (load.prompt_tokens + load.output_tokens) for load in (WARM_UP, STANDARD["single"])
    )
    weights = sum(path.stat().st_size for path in checkpoint.weight_files())
    cache = tokens * cache_bytes_per_token(config, Formats("bfloat16", False, 16))
    return WEIGHT_ALLOWANCE * weights + cache + OTHER_BYTES


def compare(model: str, runs: int) -> bool:
    limit = memory_limit(Checkpoint.open(ModelSettings(model=model)), runs)
    with (
        serving(model, "--attention-backend", "cpu") as cpu,
        serving(model, "--attention-backend", "reference") as reference,
    ):
        rounds = [(tokens_per_second(cpu, seed), tokens_per_second(reference, seed)) for seed in range(runs)]
        resident = cpu.resident_bytes()
    fast, slow = zip(*rounds, strict=True)
    speed_up = statistics.median(fast) / statistics.median(slow)
    met = speed_up >= LEAST_SPEED_UP and resident < limit
    report = {
        "processor": f"{processor()}, {psutil.cpu_count(logical=False)} cores",
        "cpu_tok_s": fast,
        "reference_tok_s": slow,
        "speed_up_of_medians": round(speed_up, 2),
        "least_speed_up": LEAST_SPEED_UP,
        "resident_gb": round(resident / 1e9, 2),
        "resident_limit_gb": round(limit / 1e9, 2),
        "targets_met": met,
    }
    print(json.dumps(report, indent=2))
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the folder that mini_glm.py wrote")
    parser.add_argument("--runs", type=integer(1), default=3, help="of each server (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        sys.exit(0 if compare(arguments.model, arguments.runs) else 1)
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
