"""What a model and its cache take, and how much of them fits. Needs no torch."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import psutil

from fourstroke.common.errors import StartupError
from fourstroke.worker.kernels.formats import Formats
from fourstroke.worker.models.config import ModelConfig
from fourstroke.worker.models.tensors import Shapes
from fourstroke.worker.settings import WorkerSettings

GIB = 1 << 30
RUNTIME_BYTES = GIB // 2  # torch, compiled kernels and one step's activations
USUAL_CPU_CACHE_BYTES = 4 * GIB


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    max_model_len: int


def cache_bytes_per_token(config: ModelConfig, formats: Formats) -> int:
    index_bytes = sum(config.owns_indexer) * formats.index_bytes(config.indexer) if config.indexer else 0
    return config.layers * formats.latent_bytes(config.attention) + index_bytes


def available_host_bytes() -> int:
    """What the machine has free or, in a container, what its limit leaves."""
    available: int = psutil.virtual_memory().available
    group = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError, KeyError):  # no control group, or no limit
        in_use = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        available = min(available, int((group / "memory.max").read_text()) - int(in_use))
    return available


def host_room_for_cache(tensors: Shapes, formats: Formats) -> int:
    needed = sum(map(math.prod, tensors.values())) * formats.value_bytes + RUNTIME_BYTES
    available = available_host_bytes()
    if needed >= available:
        raise StartupError(
            f"Not enough memory: the model needs {needed / GIB:,.1f} GiB in {formats.dtype}, "
            f"and {available / GIB:,.1f} GiB is available."
        )
    return available - needed


def size_cache(config: ModelConfig, formats: Formats, settings: WorkerSettings, room: int) -> CacheSize:
    """Fit the cache into `room` bytes, and the context into the cache."""
    context = settings.max_model_len or config.max_positions
    if context > config.max_positions:
        raise StartupError(f"--max-model-len {context} exceeds the model's {config.max_positions} positions.")
    block_bytes = cache_bytes_per_token(config, formats) * formats.block_size
    context_blocks = -(-context // formats.block_size)

    if settings.num_gpu_blocks_override:
        blocks = settings.num_gpu_blocks_override
    elif settings.kv_cache_memory_bytes:
        blocks = settings.kv_cache_memory_bytes // block_bytes
    else:  # host memory is shared with the rest of the machine, so take no more than is useful
        usual = min(USUAL_CPU_CACHE_BYTES, room // 2) // block_bytes
        blocks = max(usual, min(context_blocks, room // block_bytes))
    if not 0 < blocks * block_bytes <= room:
        raise StartupError(
            f"Not enough memory: a cache of {blocks:,} blocks of {block_bytes:,} bytes cannot be made "
            f"in the {room / GIB:,.1f} GiB that the weights leave."
        )

    tokens = blocks * formats.block_size
    if tokens < context and settings.max_model_len:
        raise StartupError(
            f"--max-model-len {context} does not fit a cache of {tokens} tokens: lower it, or enlarge the cache."
        )
    return CacheSize(blocks, min(context, tokens))
