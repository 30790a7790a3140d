"""A device that runs nothing and notes each launch. Its tensors have shapes and no data."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.worker.config.families import Family, Tile
from fourstroke.worker.device.device import Device
from fourstroke.worker.device.launcher import Options, launch_options
from fourstroke.worker.device.stream import T
from fourstroke.worker.kernels.triton.jit import varying_parameters


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: Options

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=True))

    @property
    def variant(self) -> Hashable:
        """All that Triton compiles for: types, the alignment of pointers, constants and options."""
        varying = varying_parameters(self.kernel.fn)
        fixed = [
            (value.dtype, value.storage_offset() * value.itemsize % 16 == 0)
            if isinstance(value, Tensor)
            else value
            for name, value in self.arguments.items()
            if name not in varying
        ]
        return self.name, *fixed, *self.options.values()


class MetaDevice(Device):
    place = torch.device("meta")
    has_cublas = True

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        super().__init__(family, dtype)
        self.variants: dict[Hashable, Launch] = {}  # the first launch of each

    def upload(self, host: NDArray[Any]) -> Tensor:
        return self.empty(*host.shape, dtype=getattr(torch, host.dtype.name))

    def download(self, tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def capture(self, works: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        for work in works:
            work()
        return list(works)

    def mm(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return self.empty(len(left), right.shape[1], dtype=dtype)

    def scaled_mm(self, left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor) -> Tensor:
        return self.mm(left, right, self.dtype)

    def _run(self, kernel: Any, grid: tuple[int, ...], tile: Tile, args: tuple[Any, ...]) -> None:
        self._note(Launch(kernel, grid, args, launch_options(tile, self.family.pdl)))

    def _note(self, launch: Launch) -> None:
        self.variants.setdefault(launch.variant, launch)
