"""The Python that an eager launch costs, on any machine: a rank of GLM-5.2 runs against a stub driver.

Kernels are compiled for real and tensors are on the meta device. A figure is a whole forward pass, with its
allocations and views, divided by its launches. The peer is Triton's own launch of the same kernels.
"""

import argparse
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from fourstroke.worker.config.families import FAMILIES, Tile
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.quantization import LINEAR, Quantization
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.config.weight_formats.fp8 import BlockFp8
from fourstroke.worker.device.device import CudaDevice, Device
from fourstroke.worker.device.launcher import launch_options
from fourstroke.worker.distributed.parallel_groups import ParallelGroups
from fourstroke.worker.kernels.interface import ForwardBatch, Span
from fourstroke.worker.kernels.triton.jit import INTERPRETED
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from tests.worker.kernels.triton.glm import GLM

FAMILY = FAMILIES["sm90"]
STEPS = {"decode of 1": 1, "prefill of 600": 600}
HISTORY = 30_000


class StubDriver:
    """Loads nothing, and notes each launch."""

    def __init__(self) -> None:
        self.launches: list[tuple[Any, ...]] = []
        self.utils = SimpleNamespace(
            load_binary=lambda name, binary, *_: (name, hash(binary), 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": FAMILY.shared_bytes},
        )

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", FAMILY.capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return lambda *args: self.launches.append(args)

    def take(self) -> list[tuple[Any, ...]]:
        """What a GPU would have been given: grid, stream, function, metadata, and arguments without hooks."""
        launches, self.launches = self.launches, []
        return [
            tuple(each.data_ptr() if isinstance(each, Tensor) else each for each in (*args[:6], *args[9:]))
            for args in launches
        ]


class StubDevice(CudaDevice):
    place = torch.device("meta")
    has_cublas = False
    through_triton = False

    def __init__(self) -> None:
        Device.__init__(self, FAMILY, torch.bfloat16)
        self._launchers = {}

    def _run(self, kernel: Any, grid: tuple[int, ...], tile: Tile, args: tuple[Any, ...]) -> None:
        if self.through_triton:
            kernel.run(*args, grid=grid, warmup=False, **launch_options(tile, self.family.pdl))
        else:
            super()._run(kernel, grid, tile, args)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="the fastest counts")
    repeats = parser.parse_args().repeats
    if INTERPRETED:
        sys.exit("Unset TRITON_INTERPRET.")
    driver, device = StubDriver(), StubDevice()
    triton.runtime.driver.set_active(driver)
    config, groups = (
        replace(GLM, quantization=Quantization(((LINEAR, BlockFp8(128, 128)),))),
        ParallelGroups.of(ParallelConfig(tensor=8), 0),
    )
    kernels = TritonKernels(Formats("bfloat16", True, 16, 128), 512 << 20, device)
    weights = DummyWeights(groups.shard(config), glm_tensors(config), device.place)
    model = GlmModel(config, weights, kernels, groups)
    cache, tables = KVCache(model.shard, 1, kernels), device.empty(1, 4096, dtype=torch.int32)

    print(f"{'microseconds a launch':<24}{'launches':>9}{'fourstroke':>12}{'Triton':>9}{'ratio':>8}")
    for name, count in STEPS.items():
        column = device.empty(count, dtype=torch.int32)
        rows = ForwardBatch(column, column, column, tables, [Span(0, count, HISTORY, 0)], HISTORY + count)
        fastest, launches = {False: float("inf"), True: float("inf")}, {}
        for device.through_triton in [False, True] * (1 + repeats):
            started = time.thread_time()
            model.forward(rows, cache)
            fastest[device.through_triton] = min(fastest[device.through_triton], time.thread_time() - started)
            launches[device.through_triton] = driver.take()
        if launches[False] != launches[True]:
            sys.exit("The two ways of launching gave the driver different work.")
        own, peer = (1e6 * seconds / len(launches[False]) for seconds in fastest.values())
        print(f"{name:<24}{len(launches[False]):>9,}{own:>12.1f}{peer:>9.1f}{own / peer:>8.2f}")


if __name__ == "__main__":
    main()
