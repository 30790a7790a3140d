"""Starts a runner on the Triton kernels: measure what a step needs, give the rest to the cache, capture."""

import gc
import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.engine import EngineConfig, StepLimits
from fourstroke.worker.config.memory import GIB, CacheSize, gpu_share, size_cache
from fourstroke.worker.config.probe import Gpu
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed.agreement import smallest_cache
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.runner.gpu_runner import GpuRunner
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.profile_run import profile_run
from fourstroke.worker.runner.spec_decode.setup import add_speculation

log = logging.getLogger(__name__)


def start_gpu_runner(
    engine_config: EngineConfig,
    settings: WorkerSettings,
    load_model: Callable[[], GlmModel[Tensor]],
    logits_processors: LogitsProcessors,
    text_tokens: int,
) -> tuple[GpuRunner, CacheSize]:
    limits, size, gpu = engine_config.step, engine_config.cache, engine_config.backend.gpu
    try:
        free_at_start = _free_bytes() if gpu else 0
        model = load_model()
        if gpu:  # the interpreter has nothing to compile or to measure
            started = time.monotonic()
            trial = assemble_runner(
                model, CacheSize(1, size.max_model_len), limits, logits_processors, text_tokens
            )
            free = _free_at_peak(trial, limits, size.max_model_len)
            del trial
            _release_memory()
            room = _room_for_cache(gpu, settings, limits, free_at_start, free)
            size = size_cache(engine_config.config, engine_config.formats, settings, room, on_gpu=True)
            size = smallest_cache(size, model.groups)
            log.info("Compiled the kernels and measured a step in %.1f s", time.monotonic() - started)
        started = time.monotonic()
        runner = assemble_runner(model, size, limits, logits_processors, text_tokens)
        if (graphs := capture_graphs(runner, limits, size.max_model_len)) and gpu:
            log.info("Captured %d CUDA graphs in %.1f s", graphs, time.monotonic() - started)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The GPU ran out of memory while starting, with steps of {limits.rows} rows: stop other "
            "programs that use it, or lower --max-num-batched-tokens or --gpu-memory-utilization."
        ) from None
    return runner, size


def assemble_runner(
    model: GlmModel[Tensor],
    size: CacheSize,
    limits: StepLimits,
    logits_processors: LogitsProcessors,
    text_tokens: int,
) -> GpuRunner:
    input_batch = InputBatch(limits.requests, -(-size.max_model_len // model.block_tokens))
    cache = KVCache(model.shard, size.blocks, model.kernels)
    runner = GpuRunner(model, cache, input_batch, logits_processors, text_tokens, limits)
    add_speculation(runner, limits, size.max_model_len)
    return runner


@torch.inference_mode()
def capture_graphs(runner: GpuRunner, limits: StepLimits, context: int) -> int:
    indexer = runner.model.config.indexer
    return (
        sum(graph_runner.capture_graphs(indexer, context) for graph_runner in runner.graph_runners)
        if limits.graphs
        else 0
    )


def _free_at_peak(trial: GpuRunner, limits: StepLimits, context: int) -> int:
    """Asks the driver, which also counts compiled kernels, graphs and the allocator's waste."""
    _release_memory()
    before = _free_bytes()
    profile_run(trial, limits, context)  # torch keeps what it frees, so the peak stays visible
    at_peak = _free_bytes()
    _release_memory()
    resting = _free_bytes()
    capture_graphs(trial, limits, context)
    graphs = max(resting - _free_bytes(), 0)  # their pool is theirs alone, so it adds to the peak
    log.info("A step needs %.2f GiB, and the graphs %.2f GiB", (before - at_peak) / GIB, graphs / GIB)
    return at_peak - graphs


def _room_for_cache(
    gpu: Gpu, settings: WorkerSettings, limits: StepLimits, free_at_start: int, free: int
) -> int:
    share = gpu_share(settings, gpu)
    if free_at_start < share < gpu.memory_bytes:
        log.warning("Only %.1f GiB of the GPU was free, less than the worker's share", free_at_start / GIB)
    taken = free_at_start - free
    # Steps of other shapes split the allocator's blocks differently, so keep one large block spare.
    return max(min(share, free_at_start) - taken - limits.score_budget, 0)


def _free_bytes() -> int:
    torch.cuda.synchronize()
    free: int = torch.cuda.mem_get_info()[0]
    return free


def _release_memory() -> None:
    gc.collect()  # a graph runner and its graphs refer to each other
    torch.cuda.empty_cache()
