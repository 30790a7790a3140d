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
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.offloader import DEVICE_BYTES
from fourstroke.worker.runner.profile_run import profile_run, run_largest_graphs

log = logging.getLogger(__name__)

# The driver keeps each graph's launches outside torch's allocator. This allows 8 KiB for each of 32 a layer.
GRAPH_BYTES_PER_LAYER = 256 << 10


def start_gpu_runner(
    engine_config: EngineConfig,
    settings: WorkerSettings,
    load_model: Callable[[], GlmModel[Tensor]],
    logits_processors: LogitsProcessors,
    text_tokens: int,
    pet: Callable[[], None] = lambda: None,
) -> tuple[ModelRunner[Tensor], CacheSize]:
    """`pet` is called for each dummy batch and each graph."""
    limits, size, gpu = engine_config.step, engine_config.cache, engine_config.backend.gpu
    try:
        model = load_model()
        if gpu:  # the interpreter has nothing to compile or to measure
            started = time.monotonic()
            trial = ModelRunner(
                model, CacheSize(1, size.max_model_len), limits, logits_processors, text_tokens
            )
            peak = _own_peak(trial, limits, size.max_model_len, pet)
            del trial
            _release_memory()
            room = _room_for_cache(gpu, settings, limits, peak + DEVICE_BYTES * engine_config.offloads)
            size = size_cache(engine_config.config, engine_config.formats, settings, room, on_gpu=True)
            size = smallest_cache(size, model.groups)
            log.info("Compiled the kernels and measured a step in %.1f s", time.monotonic() - started)
        started = time.monotonic()
        runner = ModelRunner(model, size, limits, logits_processors, text_tokens)
        if (graphs := runner.capture_graphs(pet)) and gpu:
            log.info("Captured %d CUDA graphs in %.1f s", graphs, time.monotonic() - started)
            log.info("The worker holds %.2f GiB between steps", torch.cuda.memory_reserved() / GIB)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The GPU ran out of memory while starting, with steps of {limits.rows} rows: stop other "
            "programs that use it, or lower --max-num-batched-tokens or --gpu-memory-utilization."
        ) from None
    return runner, size


def _own_peak(trial: ModelRunner[Tensor], limits: StepLimits, context: int, pet: Callable[[], None]) -> int:
    """The most that this process needs beside its cache. Its own allocator is blind to other processes."""
    _release_memory()
    before = torch.cuda.memory_reserved()
    profile_run(trial, limits, context, pet)  # torch keeps what it frees, so the peak stays visible
    at_peak, graphs = torch.cuda.memory_reserved(), _graph_bytes(trial, pet)
    log.info("A step needs %.2f GiB, and the graphs about %.2f GiB", (at_peak - before) / GIB, graphs / GIB)
    return at_peak + graphs  # their pool is theirs alone, so it adds to the peak


def _graph_bytes(trial: ModelRunner[Tensor], pet: Callable[[], None]) -> int:
    """Graphs hold the cache's addresses, so none is captured before the cache has its size."""
    if not trial.graphs.enabled:
        return 0
    _release_memory()
    resting = torch.cuda.memory_reserved()
    run_largest_graphs(trial, pet)
    forward = trial.on_device.forward
    layers = len(forward.sizes) * len(forward.lengths) * len(trial.model.layers)
    return torch.cuda.memory_reserved() - resting + layers * GRAPH_BYTES_PER_LAYER


def _room_for_cache(gpu: Gpu, settings: WorkerSettings, limits: StepLimits, peak: int) -> int:
    share = gpu_share(settings, gpu)
    within_reach: int = torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]
    if within_reach < share < gpu.memory_bytes:
        log.warning("Only %.1f GiB of the GPU was free, less than the worker's share", within_reach / GIB)
    # Steps of other shapes split the allocator's blocks differently, so keep one large block spare.
    return max(min(share, within_reach) - peak - limits.score_budget, 0)


def _release_memory() -> None:
    gc.collect()  # a graph runner and its graphs refer to each other
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
