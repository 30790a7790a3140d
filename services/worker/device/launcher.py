"""Launches compiled kernels. Triton's own launch spends most of its time finding the kernel again."""

import inspect
from collections.abc import Hashable
from typing import Any

import triton
import triton.language as tl

from fourstroke.worker.config.families import Tile

Options = dict[str, int]


class Launcher:
    """One kernel's compiled variants, told apart as Triton does: by types, alignment and constants."""

    def __init__(self, kernel: Any) -> None:
        kinds = [parameter.annotation for parameter in inspect.signature(kernel.fn).parameters.values()]
        self._kernel = kernel
        self._tensors = kinds.count(tl.tensor)
        self._first_constant = self._tensors + kinds.count(int)
        assert kinds == sorted(kinds, key=[tl.tensor, int, tl.constexpr].index), kernel.__name__
        self._variants: dict[Hashable, tuple[Any, Any, Any]] = {}
        driver = triton.runtime.driver.active
        self._gpu, self._current_stream = driver.get_current_device(), driver.get_current_stream

    def launch(self, grid: tuple[int, ...], tile: Tile, args: tuple[Any, ...], pdl: bool) -> None:
        key: list[Any] = [tile.warps, tile.stages, args[self._first_constant :]]
        addresses: list[int | None] = []
        for tensor in args[: self._tensors]:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                key.append((tensor.dtype, None) if address & 15 else tensor.dtype)
        if variant := self._variants.get(tuple(key)):
            run, function, metadata = variant
            x, y, z = (*grid, 1, 1)[:3]
            stream = self._current_stream(self._gpu)
            run(x, y, z, stream, function, metadata, None, None, None, *addresses, *args[self._tensors :])
        else:
            compiled = self._kernel.run(*args, grid=grid, warmup=False, **launch_options(tile, pdl))
            self._variants[tuple(key)] = compiled.run, compiled.function, compiled.packed_metadata


def launch_options(tile: Tile, pdl: bool) -> Options:
    options = {
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
        "launch_pdl": pdl,
    }
    return options | ({"maxnreg": tile.registers} if tile.registers else {})
