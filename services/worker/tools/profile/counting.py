"""Counts what a step asks of a GPU, by running it on the meta device."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.engine import choose_formats, read_model
from fourstroke.worker.config.families import Family
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import StepSettings
from fourstroke.worker.config.shard_spec import Part
from fourstroke.worker.device.stream import Event, T
from fourstroke.worker.kernels.triton.meta_device import Launch, MetaDevice
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.runner.offloader import BlockMover, entry_words
from fourstroke.worker.tools.limit import Scene
from fourstroke.worker.tools.profile.loopback import lone_rank
from fourstroke.worker.tools.profile.scenes import play
from fourstroke.worker.tools.survey import meta_runner

# Operations that return a tensor without running anything.
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view")


@dataclass
class Counts:
    kernels: Counter[str] = field(default_factory=Counter)  # launches, by name
    eager_launches: int = 0
    host_waits: int = 0
    collectives: int = 0
    collective_bytes: int = 0
    copies: int = 0  # of blocks, to or from the host
    copied_bytes: int = 0


class CountingDevice(MetaDevice):
    """A device that is always behind the host, so that it idles only when the host waits for all its work."""

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        super().__init__(family, dtype)
        self.counts = Counts()
        self.queued = 0  # launches, ever
        self._in_graph = False

    def count(self, name: str) -> None:
        self.queued += 1
        self.counts.kernels[name] += 1
        self.counts.eager_launches += not self._in_graph

    def count_collective(self, size: int) -> None:
        self.counts.collectives += 1
        self.counts.collective_bytes += size

    def mm(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        self.count("cuBLAS")
        return super().mm(left, right, dtype)

    def copy(self, source: Tensor, target: Tensor) -> None:
        self.counts.copies += 1
        self.counts.copied_bytes += source.nbytes

    def capture(self, works: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        return [partial(self._replay, work) for work in works]

    def record_event(self) -> Event:
        return _CountingEvent(self)

    def _replay(self, work: Callable[[], T]) -> T:
        self._in_graph = True
        result = work()
        self._in_graph = False
        return result

    def _note(self, launch: Launch) -> None:
        self.count(launch.name)


class _CountingEvent:
    def __init__(self, device: CountingDevice) -> None:
        self._device = device
        self._queued = device.queued

    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        self._device.counts.host_waits += self._device.queued == self._queued


class TorchLaunches(TorchDispatchMode):
    """Each of torch's operations on the device counts as one launch."""

    def __init__(self, count: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count = count

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and result else result
        name = operation.overloadpacket.__name__
        if (
            isinstance(first, Tensor)
            and first.is_meta
            and not (operation.is_view or name.startswith(_NO_KERNEL))
        ):
            self._count(f"torch.{name}")
        return result


class StepCounter:
    def __init__(self, checkpoint: Checkpoint, settings: StepSettings, family: Family) -> None:
        architecture, config = read_model(checkpoint, settings)
        self._device = CountingDevice(family, getattr(torch, choose_formats(settings, config).dtype))
        groups = lone_rank(ParallelConfig.of(settings), self._device.count_collective)
        self._runner = meta_runner(architecture, config, settings, self._device, groups)
        self._runner.capture_graphs()

    def count(self, scene: Scene) -> Counts:
        periods: list[Counts] = []

        def start_period() -> None:
            self._device.counts = Counts()
            periods.append(self._device.counts)

        with TorchLaunches(self._device.count):
            play(self._runner, scene, 3, start_period)
        return periods[0]

    def count_transfer(self, tokens: int, is_load: bool) -> Counts:
        """What this rank's offloader does for a prefix of this length."""
        model = self._runner.model
        blocks = np.arange(-(-tokens // model.block_tokens))
        arrays = KVCache(model.shard, len(blocks), model.kernels).arrays
        twins = len(model.shard.cache_twins(range(model.shard.parallel.ranks)))
        memory = np.zeros((twins, entry_words(arrays)), np.int64)
        mover = BlockMover(arrays, self._device, memory, Part(0, twins))
        self._device.counts = Counts()
        with TorchLaunches(self._device.count):
            (mover.load if is_load else mover.store)(blocks, blocks % twins, np.zeros_like(blocks))
        return self._device.counts
