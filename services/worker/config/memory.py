"""What a model and its cache take, and how much of them fits. Needs no torch."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.held_weights import HeldWeights
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.probe import Gpu
from fourstroke.worker.config.settings import StepSettings, WorkerSettings
from fourstroke.worker.config.shard_spec import ShardSpec, stage_shards
from fourstroke.worker.config.tensors import Shapes

GIB = 1 << 30
RUNTIME_BYTES = GIB // 2  # torch, compiled kernels and one step's activations
USUAL_CPU_CACHE_BYTES = 4 * GIB
MOST_GPU_BLOCKS = 1 << 20  # a tiny model would otherwise burden the scheduler with many millions
MOST_TIER_ENTRIES = 1 << 21  # likewise; this is 1.7 TiB of GLM-5.2


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    max_model_len: int


def cache_bytes_per_token(config: ModelConfig, formats: Formats) -> int:
    """A token takes these bytes in the whole model's cache, with each layer's entry counted once."""
    return _entry_bytes(ShardSpec(config), formats)


def rank_cache_bytes_per_token(config: ModelConfig, formats: Formats, parallel: ParallelConfig) -> int:
    """What one more token of context takes on the fullest rank, on average under DCP."""
    return -(-_rank_entry_bytes(config, formats, parallel) // parallel.context)


def _rank_entry_bytes(config: ModelConfig, formats: Formats, parallel: ParallelConfig) -> int:
    return max(_entry_bytes(shard, formats) for shard in stage_shards(config, parallel))


def _entry_bytes(shard: ShardSpec, formats: Formats) -> int:
    config, owners = shard.own_config, sum(shard.config.owns_indexer[layer] for layer in shard.layers)
    index_bytes = owners * formats.index_bytes(config.indexer) if config.indexer else 0
    return len(shard.layers) * formats.attention_bytes(config.attention) + index_bytes


def rank_weight_bytes(
    config: ModelConfig, tensors: Shapes, formats: Formats, parallel: ParallelConfig, on_gpu: bool
) -> int:
    """The weights take these bytes on the fullest rank."""
    held = HeldWeights(config)
    return max(
        sum(held.bytes(shard, name, shape, formats, on_gpu) for name, shape in tensors.items())
        for shard in stage_shards(config, parallel)
    )


def available_host_bytes() -> int:
    """What the machine has free or, in a container, what its limit leaves."""
    available: int = psutil.virtual_memory().available
    group = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError, KeyError):  # no control group, or no limit
        in_use = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        available = min(available, int((group / "memory.max").read_text()) - int(in_use))
    return available


def host_room_for_cache(
    config: ModelConfig, tensors: Shapes, formats: Formats, parallel: ParallelConfig
) -> int:
    """Each of the ranks that share this machine's memory has these bytes for its cache."""
    ranks = parallel.local_ranks
    needed = ranks * (rank_weight_bytes(config, tensors, formats, parallel, on_gpu=False) + RUNTIME_BYTES)
    available = available_host_bytes()
    if needed >= available:
        raise StartupError(
            f"Not enough memory: the model needs {needed / GIB:,.1f} GiB in {formats.dtype}"
            f"{f' on {ranks} ranks' if ranks > 1 else ''}, and {available / GIB:,.1f} GiB is available."
        )
    return (available - needed) // ranks


def gpu_share(settings: WorkerSettings, gpu: Gpu) -> int:
    """The bytes that the worker may take. A cache whose size is given may use the whole card."""
    sized = settings.num_gpu_blocks_override or settings.kv_cache_memory_bytes
    return gpu.memory_bytes if sized else int(gpu.memory_bytes * settings.gpu_memory_utilization)


def gpu_room_for_cache(
    config: ModelConfig, tensors: Shapes, formats: Formats, settings: WorkerSettings, gpu: Gpu
) -> int:
    parallel = ParallelConfig.of(settings)
    if parallel.local_ranks > gpu.visible:
        raise StartupError(
            f"Too few GPUs: {parallel.local_ranks} ranks on this machine need one each, and it shows "
            f"{gpu.visible}. Lower the parallel sizes, or start the worker on several machines with --nnodes."
        )
    needed = rank_weight_bytes(config, tensors, formats, parallel, on_gpu=True)
    share = gpu_share(settings, gpu)
    if needed >= share:
        raise StartupError(
            f"Not enough GPU memory: the weights need {needed / GIB:,.1f} GiB"
            f"{f' on each of {parallel.ranks} ranks' if parallel.ranks > 1 else ''}, and the worker may use "
            f"{share / GIB:,.1f} of the {gpu.name}'s {gpu.memory_bytes / GIB:,.1f} GiB "
            f"(--gpu-memory-utilization)."
        )
    return share - needed


def wanted_context(config: ModelConfig, settings: StepSettings) -> int:
    context = settings.max_model_len or config.max_positions
    if context > config.max_positions:
        raise StartupError(
            f"--max-model-len {context} exceeds the model's {config.max_positions} positions. If its RoPE is "
            "scaled for more, say so with --hf-overrides.max_position_embeddings."
        )
    return context


def size_cache(
    config: ModelConfig, formats: Formats, settings: WorkerSettings, room: int, on_gpu: bool = False
) -> CacheSize:
    """Fit each rank's cache into `room` bytes, and the context into the cache."""
    context = wanted_context(config, settings)
    parallel = ParallelConfig.of(settings)
    block_bytes = _rank_entry_bytes(config, formats, parallel) * formats.block_size
    block_tokens = formats.block_size * parallel.context
    context_blocks = -(-context // block_tokens)

    if settings.num_gpu_blocks_override:
        blocks = settings.num_gpu_blocks_override
    elif settings.kv_cache_memory_bytes:
        blocks = settings.kv_cache_memory_bytes // block_bytes
    elif on_gpu:
        blocks = min(room // block_bytes, MOST_GPU_BLOCKS)
    else:  # host memory is shared with the rest of the machine, so take no more than is useful
        usual = min(USUAL_CPU_CACHE_BYTES // parallel.local_ranks, room // 2) // block_bytes
        blocks = max(usual, min(context_blocks, room // block_bytes))
    if not 0 < blocks * block_bytes <= room:
        raise StartupError(
            f"Not enough memory: a cache of {blocks:,} blocks of {block_bytes:,} bytes cannot be made "
            f"in the {room / GIB:,.1f} GiB that the model leaves."
        )

    tokens = blocks * block_tokens
    if tokens < context and settings.max_model_len:
        raise StartupError(
            f"--max-model-len {context} does not fit a cache of {tokens} tokens: "
            "lower it, or enlarge the cache."
        )
    return CacheSize(blocks, min(context, tokens))


def tier_tokens(config: ModelConfig, formats: Formats, settings: WorkerSettings, machine_ranks: int) -> int:
    """What --kv-offloading-size holds in all pools, if each machine has this many ranks."""
    parallel = ParallelConfig.of(settings)
    block_tokens, block_bytes = formats.block_size * parallel.context, Counter[range]()
    for rank in range(parallel.ranks):
        shard, first = ShardSpec(config, parallel, rank), rank - rank % machine_ranks
        machine = range(first, min(first + machine_ranks, parallel.ranks))
        if shard.cache_twins(machine)[0] == rank:
            block_bytes[machine] += _entry_bytes(shard, formats) * formats.block_size
        if shard.is_last and shard.channels.number == 0:
            block_bytes[machine] += config.routed_experts_bytes * block_tokens
    entries = int(settings.kv_offloading_size * GIB) // max(block_bytes.values())
    return min(entries, MOST_TIER_ENTRIES) * block_tokens * parallel.data
