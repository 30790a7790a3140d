"""Times steps on this machine's GPU, with dummy weights."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from fourstroke.worker.config.engine import EngineConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.kernels.interface import Kernels
from fourstroke.worker.kernels.loading import load_kernels
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.runner.gpu_startup import start_gpu_runner
from fourstroke.worker.tools.limit import Peaks, Scene
from fourstroke.worker.tools.profile.loopback import lone_rank
from fourstroke.worker.tools.profile.scenes import MOST_DECODE_STEPS, play
from fourstroke.worker.tools.survey import NoLogitsProcessors

PREFILL_STEPS = 4
TRACED_STEPS = 2


class KernelTime(NamedTuple):
    name: str
    launches: float  # in a step
    seconds: float


class StepTimer:
    def __init__(self, engine_config: EngineConfig, settings: WorkerSettings) -> None:
        self.peaks = measure_peaks()
        torch.cuda.empty_cache()
        config, groups = engine_config.config, lone_rank(ParallelConfig.of(settings))
        kernels = cast(
            Kernels[Tensor],
            load_kernels(engine_config.backend, engine_config.formats, engine_config.step.score_budget),
        )

        def load_model() -> GlmModel[Tensor]:
            weights = DummyWeights(groups.shard(config), engine_config.tensors, kernels.device)
            return GlmModel(config, weights, kernels, groups)

        self._runner, size = start_gpu_runner(
            engine_config, settings, load_model, NoLogitsProcessors(), config.vocab_size
        )
        self.context = size.max_model_len
        self._fill_cache(min(engine_config.step.rows, self.context - 1))

    def seconds(self, scene: Scene) -> float:
        """The median. The first step has no overlap before it, and the last none after."""
        stamps: list[float] = []
        steps = MOST_DECODE_STEPS if scene.kind == "decode" else PREFILL_STEPS
        play(self._runner, scene, steps, lambda: stamps.append(time.perf_counter()))
        return float(np.median(np.diff(stamps[:-1])))

    def kernels(self, scene: Scene) -> list[KernelTime]:
        """Longest first. Kernels overlap, so each is charged from the end of the one before it."""
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as trace:
            play(self._runner, scene, TRACED_STEPS, lambda: None)
        assert trace.profiler is not None
        events = [
            (event.end_ns(), event.start_ns(), event.name())
            for event in trace.profiler.kineto_results.events()
            if event.device_type().name == "CUDA"
        ]
        spent: dict[str, list[int]] = defaultdict(list)
        busy_until = 0
        for end, start, name in sorted(events):
            spent[name].append(end - max(start, busy_until))
            busy_until = end
        times = (
            KernelTime(name, len(each) / TRACED_STEPS, sum(each) / 1e9 / TRACED_STEPS)
            for name, each in spent.items()
        )
        return sorted(times, key=lambda kernel: -kernel.seconds)

    @torch.inference_mode()
    def _fill_cache(self, rows: int) -> None:
        """Copies of one real prefill make the histories, so that scores differ as real ones do."""
        for array in self._runner.cache.arrays:
            array.zero_()
        play(self._runner, Scene("prefill", 1, rows, 0), 1, lambda: None)
        for array in self._runner.cache.arrays:
            filled, blocks = max(rows // self._runner.model.block_tokens, 1), array.shape[1]
            while filled < blocks:
                count = min(filled, blocks - filled)
                for layer in array:
                    layer[filled : filled + count] = layer[:count]
                filled += count


def measure_peaks(side: int = 8192) -> Peaks:
    source = torch.empty(16 * side * side, dtype=torch.uint8, device="cuda")
    square = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    target = torch.empty_like(source)
    copy, product = _device_seconds(lambda: target.copy_(source)), _device_seconds(lambda: square @ square)
    return Peaks(2 * len(source) / copy, 2 * side**3 / product)


def _device_seconds(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1000
