"""Reserves the host tier, and lays it out among the ranks. All ranks call each function together."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import torch

from fourstroke.common.errors import StartupError
from fourstroke.common.rpc.identity import fingerprint_weights
from fourstroke.v1.worker_pb2 import DescribeResponse
from fourstroke.worker.config.engine import EngineConfig
from fourstroke.worker.config.memory import (
    MOST_TIER_ENTRIES,
    RUNTIME_BYTES,
    rank_cache_bytes_per_token,
    rank_weight_bytes,
)
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.shard_spec import Part
from fourstroke.worker.device.stream import Stream
from fourstroke.worker.distributed.group_coordinator import as_tensor
from fourstroke.worker.distributed.parallel_groups import ParallelGroups
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.offloader import BlockMover, Offloader, Words, entry_words
from fourstroke.worker.runner.tier_file import TierFile

log = logging.getLogger(__name__)


def reserve_tier(engine_config: EngineConfig, settings: WorkerSettings, groups: ParallelGroups) -> Words:
    """This machine's. It comes before the weights, so that a refusal costs no loading."""
    first = groups.parallel.machine_of(groups.rank).start
    own = TierFile.claim(settings, _ranks_bytes(engine_config, groups)) if groups.rank == first else None
    [number] = groups.world_cpu.compare(own.number if own else 0)[first]
    return (own or TierFile(settings, number)).map()


def start_offloader(
    runner: ModelRunner[Any],
    memory: Words,
    engine_config: EngineConfig,
    weight_files: list[Path],
    description: DescribeResponse,
) -> None:
    """Gives the runner its offloader, and adds the tier to the description."""
    groups, shard = runner.model.groups, runner.model.shard
    machine = groups.parallel.machine_of(groups.rank)
    twins = shard.cache_twins(machine)
    caches = [as_tensor(array) for array in runner.cache.arrays]
    experts = [torch.from_numpy(runner.routed_experts.pages[None])] if runner.routed_experts else []
    # Each rank has a region of the memory for its experts, and the first of twins has one for their cache.
    own = entry_words(caches) if groups.rank == twins[0] else 0, entry_words(experts) if experts else 0
    widths = [
        width for pair in groups.world_cpu.compare(*own)[machine.start : machine.stop] for width in pair
    ]
    fitting = min((len(memory) - 1) // sum(widths), MOST_TIER_ENTRIES)
    mark = _fingerprint(memory[0], widths, *_makers(runner, engine_config, weight_files))
    everyone = groups.world_cpu.compare(fitting, mark)
    count, identity = min(fitting for fitting, _ in everyone), _fingerprint(everyone)
    if not count:
        raise StartupError(f"--kv-offloading-size is less than one block, of {8 * sum(widths):,} bytes.")

    def region(number: int) -> Words:
        return memory[1 + count * sum(widths[:number]) :][: count * widths[number]].reshape(count, -1)

    stream, share = runner.kernels.stream, Part(twins.index(groups.rank), len(twins))
    movers = [BlockMover(caches, stream, region(2 * machine.index(twins[0])), share)]
    if experts:
        movers.append(BlockMover(experts, Stream(), region(2 * machine.index(groups.rank) + 1)))
    runner.offloader = Offloader(stream, movers, identity)
    description.tier_entries, description.tier = count, f"{identity:016x}"
    log.info("Host memory holds %d blocks of %d tokens", count, description.block_size)


def _makers(runner: ModelRunner[Any], engine_config: EngineConfig, weight_files: list[Path]) -> list[object]:
    """All that decides a block's bytes, but for its tokens. A restart may have changed any of it."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [
        fingerprint_weights(weight_files),
        # Samples can miss a training that has changed few tensors.
        [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files],
        engine_config.config,
        engine_config.formats,
        runner.model.groups.parallel,
        runner.kernels.describe(),
        hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest(),
    ]


def _fingerprint(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def _ranks_bytes(engine_config: EngineConfig, groups: ParallelGroups) -> int:
    """Of host memory, which this machine's ranks are yet to take."""
    config, formats, parallel = engine_config.config, engine_config.formats, groups.parallel
    each = RUNTIME_BYTES
    if engine_config.backend.gpu is None:
        tokens = engine_config.cache.blocks * formats.block_size * parallel.context
        each += rank_weight_bytes(config, engine_config.tensors, formats, parallel, on_gpu=False)
        each += tokens * rank_cache_bytes_per_token(config, formats, parallel)
    return parallel.local_ranks * each
