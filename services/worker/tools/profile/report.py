"""Profiles each scene in turn."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.backend import Workload, choose_backend
from fourstroke.worker.config.engine import StepLimits, choose_formats, make_engine_config, read_model
from fourstroke.worker.config.memory import wanted_context
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.probe import Gpu
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.tools.limit import Scene, StepLimit
from fourstroke.worker.tools.profile.counting import StepCounter
from fourstroke.worker.tools.profile.loopback import lone_rank
from fourstroke.worker.tools.profile.scenes import rows_elsewhere, scenes
from fourstroke.worker.tools.profile.timing import StepTimer

TRANSFER_TOKENS = 8192


class Profiler:
    def __init__(self, checkpoint: Checkpoint, settings: WorkerSettings, gpu: Gpu, timed: bool) -> None:
        """If `timed`, `gpu` is this machine's."""
        _, config = read_model(checkpoint, settings)
        parallel, formats = ParallelConfig.of(settings), choose_formats(settings, config)
        parallel.check(config)
        gpu = replace(gpu, visible=parallel.ranks)
        backend = choose_backend("triton", Workload.of(config, formats, parallel), gpu).with_pdl(
            settings.enable_pdl
        )
        assert backend.family is not None
        self._dp_size = parallel.data
        context, self.timer = wanted_context(config, settings), None
        if timed:
            engine_config = make_engine_config(
                checkpoint, replace(settings, attention_backend="triton", load_format="dummy"), gpu
            )
            self.timer = StepTimer(engine_config, settings)
            self._limit = StepLimit(
                lone_rank(parallel).shard(config), engine_config.tensors, formats, backend.family.fp8
            )
            context = self.timer.context
        family = replace(backend.family, processors=gpu.processors)
        self._counter = StepCounter(checkpoint, replace(settings, max_model_len=context), family)
        self._scenes = scenes(StepLimits.of(settings, on_gpu=True), context)

    def steps(self) -> Iterator[dict[str, Any]]:
        for scene in self._scenes:
            yield self._count(scene) | (self._time(scene, self.timer) if self.timer else {})

    def transfers(self) -> Iterator[dict[str, Any]]:
        """Those of the host tier are only counted."""
        for kind in ("store", "load"):
            counts = self._counter.count_transfer(TRANSFER_TOKENS, is_load=kind == "load")
            yield {
                "kind": kind,
                "tokens": TRANSFER_TOKENS,
                "launches": counts.kernels.total(),
                "copies": counts.copies,
                "bytes": counts.copied_bytes,
            }

    def _count(self, scene: Scene) -> dict[str, Any]:
        counts = self._counter.count(scene)
        return {
            "kind": scene.kind,
            "requests": scene.requests,
            "rows": scene.rows,
            "history": scene.history,
            "launches": counts.kernels.total(),
            "eager_launches": counts.eager_launches,
            "host_waits": counts.host_waits,
            "collectives": counts.collectives,
            "collective_bytes": counts.collective_bytes,
            "kernels": [{"name": name, "launches": count} for name, count in counts.kernels.most_common()],
        }

    def _time(self, scene: Scene, timer: StepTimer) -> dict[str, Any]:
        seconds = timer.seconds(scene)
        all_rows = scene.rows + (self._dp_size - 1) * rows_elsewhere(scene)
        return {
            "milliseconds": round(seconds * 1000, 3),
            "share_of_limit": round(self._limit.seconds(scene, timer.peaks, all_rows) / seconds, 3),
            "kernels": [
                {"name": name, "launches": launches, "milliseconds": round(spent * 1000, 3)}
                for name, launches, spent in timer.kernels(scene)
            ],
        }
