"""Where kernels run. Everything that only CUDA can do is in `CudaDevice`, so the rest runs anywhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.families import Family, Tile
from fourstroke.worker.device.launcher import Launcher, launch_options
from fourstroke.worker.device.stream import Event, Stream, T

MOST_PROGRAMS, MOST_ON_SHORT_SIDES = 2**31 - 1, 65535  # of a grid

Work = Callable[[], Tensor]


class Device(Stream):
    """Launches Triton's kernels. It does each thing at once and in order, as the interpreter needs."""

    is_host = False
    has_cublas = False

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        self.family = family
        self.dtype = dtype  # of activations
        self.tiles = family.float32_tiles if dtype == torch.float32 else family.tiles
        self.codes = torch.float8_e4m3fn if family.fp8 else torch.uint8  # how kernels see E4M3 values
        # Whether activations meet FP8 weights as FP8. If not, the weights are widened.
        self.quantises = family.fp8 and dtype != torch.float32

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.place)

    def as_codes(self, cache: Tensor) -> Tensor:
        """A cache as kernels read it. One that holds FP8 is kept as bytes, which torch can index."""
        return cache.view(self.codes) if cache.dtype == torch.uint8 else cache

    def upload(self, host: NDArray[Any]) -> Tensor:
        return torch.from_numpy(host.copy()).to(self.place)

    def launch(self, kernel: Any, grid: tuple[int, ...], tile: Tile, *args: Any) -> None:
        if grid[0] > MOST_PROGRAMS or max(grid[1:], default=0) > MOST_ON_SHORT_SIDES:
            raise ValueError(f"The grid {grid} of {kernel.__name__} exceeds CUDA's limits.")
        self._run(kernel, grid, tile, args)

    def _run(self, kernel: Any, grid: tuple[int, ...], tile: Tile, args: tuple[Any, ...]) -> None:
        with np.errstate(all="ignore"):  # lanes that are masked off may hold anything
            kernel.run(*args, grid=grid, warmup=False, **launch_options(tile, pdl=False))

    def mm(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """cuBLAS's product of 16-bit matrices."""
        return torch.mm(left, right) if dtype == left.dtype else torch.mm(left, right, out_dtype=dtype)

    def scaled_mm(self, left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor) -> Tensor:
        """cuBLAS's product of E4M3 matrices, with scales for blocks of 1 x 128 and of 128 x 128."""
        rows, blocks = functional.ScalingType.BlockWise1x128, functional.ScalingType.BlockWise128x128
        return functional.scaled_mm(
            left, right, left_scales, rows, right_scales, blocks, output_dtype=self.dtype
        )

    @contextmanager
    def beside(self, work: Work) -> Iterator[Tensor]:
        """Run `work` alongside the body. Its result may be read, and its inputs freed, only afterwards."""
        yield work()


class CudaDevice(Device):
    place = torch.device("cuda")  # the process's current GPU
    has_cublas = True

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        super().__init__(family, dtype)
        self._side = torch.cuda.Stream()
        self._copies = torch.cuda.Stream()
        self._launchers: dict[Callable[..., None], Launcher] = {}
        # cuBLAS would otherwise add the parts of a split product in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def upload(self, host: NDArray[Any]) -> Tensor:
        # torch pools pinned buffers, and reuses one only after the copies that read it have run.
        return torch.from_numpy(host).pin_memory().to(self.place, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return self.pinned(tensor).copy_(tensor, non_blocking=True)

    def pinned(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def for_copies(self) -> Stream:
        # torch keeps a current GPU and stream for each thread, and a new thread starts on the first GPU.
        torch.cuda.set_device(self._copies.device)
        torch.cuda.set_stream(self._copies)
        return self

    def _run(self, kernel: Any, grid: tuple[int, ...], tile: Tile, args: tuple[Any, ...]) -> None:
        if (launcher := self._launchers.get(kernel.fn)) is None:
            launcher = self._launchers[kernel.fn] = Launcher(kernel)
        try:
            launcher.launch(grid, tile, args, self.family.pdl)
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

    def capture(self, works: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        for work in works:
            work()  # nothing may compile or load while the stream is being captured
        # `torch.cuda.graph` would do these two for every graph, and each would allocate anew.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # Graphs never run at the same time, so they can share one pool of memory.
        pool = torch.cuda.graph_pool_handle()
        replays: list[Callable[[], T]] = []
        with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
            for work in works:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
                replays.append(partial(_replay, graph, result))
        torch.cuda.synchronize()  # beginning a capture queues a little work on that stream
        return replays

    def record_event(self) -> Event:
        event = torch.cuda.Event()
        event.record()
        return event


def _replay(graph: torch.cuda.CUDAGraph, result: T) -> T:
    graph.replay()
    return result
