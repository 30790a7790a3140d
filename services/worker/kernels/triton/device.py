"""Where kernels run. Everything that only CUDA can do is in `CudaDevice`, so the rest runs anywhere."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import cache_folder
from fourstroke.worker.kernels.triton.families import Family, Tile

INTERPRETED: bool = triton.knobs.runtime.interpret
GRID_LIMITS = (2**31 - 1, 65535, 65535)

Work = Callable[[], Tensor]

if INTERPRETED:
    from fourstroke.worker.kernels.triton.interpreter import repair

    repair()
else:
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))


@cache
def varying_parameters(function: Callable[..., None]) -> list[str]:
    return [name for name, kind in inspect.get_annotations(function).items() if kind is int]


def kernel(function: Callable[..., None]) -> Any:
    """A Triton kernel. Its `int` parameters vary from step to step, so their values never recompile it."""
    return triton.jit(function, do_not_specialize=varying_parameters(function))


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(function)


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def padded(width: int, least: int = 16) -> int:
    """The side of a tile that holds `width`: a power of two, by default large enough for a product."""
    return max(1 << (width - 1).bit_length(), least)


class Fence(Protocol):
    """A point in the device's queue of work."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Device:
    """Does each thing at once and in order, as the interpreter needs."""

    place = torch.device("cpu")

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        self.family = family
        self.dtype = dtype  # of activations
        self.tiles = family.float32_tiles if dtype == torch.float32 else family.tiles
        self.codes = torch.float8_e4m3fn if family.fp8 else torch.uint8  # how kernels see E4M3 values

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.place)

    def upload(self, host: NDArray[Any]) -> Tensor:
        """A copy on the device. The caller may change `host` as soon as this returns."""
        return torch.from_numpy(host.copy()).to(self.place)

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which may be read once a later fence has been passed."""
        return tensor

    def launch(self, kernel: Any, grid: tuple[int, ...], tile: Tile, *args: Any) -> None:
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            raise ValueError(f"The grid {grid} of {kernel.__name__} exceeds CUDA's limits.")
        self._run(
            kernel, grid, args, {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        )

    def _run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, int]
    ) -> None:
        with np.errstate(all="ignore"):  # lanes that are masked off may hold anything
            kernel.run(*args, grid=grid, warmup=False, **options)

    @contextmanager
    def beside(self, work: Work) -> Iterator[Tensor]:
        """Run `work` alongside the body. Its result may be read, and its inputs freed, only afterwards."""
        yield work()

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """Functions that repeat each work on the same buffers. A result lasts until any of them is called."""
        return list(works)

    def fence(self) -> Fence:
        return _Passed()


class CudaDevice(Device):
    place = torch.device("cuda")  # the process's current GPU

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        super().__init__(family, dtype)
        self._side = torch.cuda.Stream()

    def upload(self, host: NDArray[Any]) -> Tensor:
        # torch pools pinned buffers, and reuses one only after the copies that read it have run.
        return torch.from_numpy(host).pin_memory().to(self.place, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def _run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, int]
    ) -> None:
        try:
            kernel.run(*args, grid=grid, warmup=False, **options)
        except triton.OutOfResources as error:
            raise StartupError(
                f"This model's dimensions are too large for the {self.family.name} tiles: {kernel.__name__} "
                f"needs {error.required} of {error.name}, and the GPU has {error.limit}."
            ) from None

    @contextmanager
    def beside(self, work: Work) -> Iterator[Tensor]:
        # The result's memory belongs to the side stream. That stream always waits for the main one
        # before it starts, so it cannot reuse the memory while the main one still reads it.
        main = torch.cuda.current_stream()
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            result = work()
        yield result
        main.wait_stream(self._side)

    def capture(self, works: Sequence[Work]) -> list[Work]:
        # Graphs never run at the same time, so they can share one pool of memory.
        pool = torch.cuda.graph_pool_handle()
        replays: list[Work] = []
        for work in works:
            work()  # nothing may compile or load while the stream is being captured
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                result = work()
            replays.append(partial(_replay, graph, result))
        return replays

    def fence(self) -> Fence:
        event = torch.cuda.Event()
        event.record()
        return event


def _replay(graph: torch.cuda.CUDAGraph, result: Tensor) -> Tensor:
    graph.replay()
    return result
