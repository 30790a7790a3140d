"""Activations between kernels: as partial sums that their reader adds, and as FP8 that their writer made."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.formats import round_up
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.jit import ceil_div, helper
from fourstroke.worker.kernels.triton.numerics import quantise

SCALE_FLOOR = tl.constexpr(1e-12)
ROW_ALIGNMENT = 4  # of FP8 activations, as cuBLAS needs


@dataclass(frozen=True)
class Parts:
    """Where the terms of a row's values lie, in elements."""

    row_stride: int
    count: int
    part_stride: int

    @staticmethod
    def of(x: Tensor) -> "Parts":
        """For [rows, width], or for [rows, parts, width] that is still to be summed over its parts."""
        strides = x.stride()
        return _parts(strides[0], x.shape[1], strides[1]) if len(strides) == 3 else _parts(strides[0], 1, 0)


_parts = cache(Parts)


@helper
def load_sums(pointers: tl.tensor, mask: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Float32 sums of the parts, in a fixed order. `pointers` are those of the first part."""
    COUNT: tl.constexpr = P.count
    total = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, COUNT):
        total += tl.load(pointers + part * P.part_stride, mask=mask, other=0.0).to(tl.float32)
    return total


class Operand(NamedTuple):
    """Activations [rows, inputs], or E4M3 codes with scales [inputs / group, rows] and perhaps spare rows."""

    values: Tensor
    scales: Tensor | None = None
    group: int = 0

    @classmethod
    def room_for(cls, device: Device, rows: int, width: int, group: int) -> "Operand":
        rows = round_up(rows, ROW_ALIGNMENT)
        scales = device.empty(ceil_div(width, group), rows, dtype=torch.float32)
        return cls(device.empty(rows, width, dtype=device.codes), scales, group)


class Quantised(Tensor):
    """Activations whose writer has also made their FP8 form. Any operation on them gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    operand: Operand


class Output(NamedTuple):
    """Room for a kernel's result and, if FP8 weights will read it, for its FP8 form."""

    values: Tensor
    codes: Tensor | None
    scales: Tensor | None
    scale_stride: int
    group: int

    @classmethod
    def of(cls, device: Device, rows: int, width: int, group: int) -> "Output":
        if not group:
            return cls(device.empty(rows, width), None, None, 0, 0)
        values = device.empty(rows, width).as_subclass(Quantised)
        codes, scales, _ = values.operand = Operand.room_for(device, rows, width, group)
        return cls(values, codes, scales, round_up(rows, ROW_ALIGNMENT), group)


@helper
def store_quantised(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write float32 [rows, columns] into an `Operand` of WIDTH inputs, from its column `first` on."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1] // GROUP
    rounded, scale = quantise(tl.reshape(values, (ROWS * GROUPS, GROUP)), SCALE_FLOOR, codes.dtype.element_ty)
    rows, real = rows[:, None], real[:, None]
    columns = first + tl.arange(0, values.shape[1])[None, :]
    groups = first // GROUP + tl.arange(0, GROUPS)[None, :]
    tl.store(codes + rows * WIDTH + columns, tl.reshape(rounded, values.shape), mask=real & (columns < WIDTH))
    scales += groups * scale_stride + rows
    tl.store(scales, tl.reshape(scale, (ROWS, GROUPS)), mask=real & (groups * GROUP < WIDTH))
