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
from fourstroke.worker.runner.profile_run import profile_run

log = logging.getLogger(__name__)


def start_gpu_runner(
    engine_config: EngineConfig,
    settings: WorkerSettings,
    load_model: Callable[[], GlmModel[Tensor]],
    logits_processors: LogitsProcessors,
    text_tokens: int,
) -> tuple[ModelRunner[Tensor], CacheSize]:
    limits, size, gpu = engine_config.step, engine_config.cache, engine_config.backend.gpu
    try:
        free_at_start = _free_bytes() if gpu else 0
        model = load_model()
        if gpu:  # the interpreter has nothing to compile or to measure
            started = time.monotonic()
            trial = ModelRunner(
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
        runner = ModelRunner(model, size, limits, logits_processors, text_tokens)
        if (graphs := runner.capture_graphs()) and gpu:
            log.info("Captured %d CUDA graphs in %.1f s", graphs, time.monotonic() - started)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The GPU ran out of memory while starting, with steps of {limits.rows} rows: stop other "
            "programs that use it, or lower --max-num-batched-tokens or --gpu-memory-utilization."
        ) from None
    return runner, size


def _free_at_peak(trial: ModelRunner[Tensor], limits: StepLimits, context: int) -> int:
    """Asks the driver, which also counts compiled kernels, graphs and the allocator's waste."""
    _release_memory()
    before = _free_bytes()
    profile_run(trial, limits, context)  # torch keeps what it frees, so the peak stays visible
    at_peak = _free_bytes()
    _release_memory()
    resting = _free_bytes()
    trial.capture_graphs()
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
