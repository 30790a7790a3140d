"""RMS norm, with the residual add before it and the quantisation after it."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import Norm
from fourstroke.worker.kernels.triton.activations import Output, Parts, load_sums, store_quantised
from fourstroke.worker.kernels.triton.jit import follow, helper, kernel, padded
from fourstroke.worker.kernels.triton.numerics import store_rows


@helper
def load_gains(weight: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(weight + columns, mask=columns < WIDTH, other=0.0)


@helper
def normalise(values: tl.tensor, gains: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Normalises float32 [rows, columns], which has zeros past WIDTH."""
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + EPS)[:, None] * gains


@helper
def store_output(
    values: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Fill whole rows of an `Output`. The codes are those that quantising `out` afterwards would give."""
    values = values.to(out.dtype.element_ty)
    store_rows(out + rows * WIDTH, real, values, WIDTH)
    if codes is not None:
        store_quantised(values.to(tl.float32), codes, scales, scale_stride, rows, real, 0, WIDTH, GROUP)


@kernel
def rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    GROUP: tl.constexpr,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    gains = load_gains(weight, WIDTH, TILE.columns)
    follow()
    rows = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    columns = tl.arange(0, TILE.columns)[None, :]
    values = load_sums(x + rows[:, None] * P.row_stride + columns, columns < WIDTH, P)
    if residual is not None:
        stream = residual + rows[:, None] * WIDTH + columns
        values += tl.load(stream, mask=columns < WIDTH, other=0.0).to(tl.float32)
        total = values.to(residual.dtype.element_ty)
        tl.store(stream, total, mask=columns < WIDTH)
        values = total.to(tl.float32)
    values = normalise(values, gains, WIDTH, EPS)
    store_output(values, out, codes, scales, scale_stride, rows, rows >= 0, WIDTH, GROUP)


class TritonNorm(Norm[Tensor]):
    def __init__(self, device: Device, weight: Tensor, eps: float, group: int) -> None:
        """With a `group`, its results are quantised too."""
        self.device = device
        self.weight = weight.to(device.place, torch.float32, copy=True)
        self.width = len(weight)
        self.eps = eps
        self.group = group
        columns = padded(self.width, max(group, 16))
        self.tile = Tile(columns=columns, warps=min(max(columns // 512, 1), device.tiles.norm_warps))

    def __call__(self, x: Tensor) -> Tensor:
        return self.add(x, None)

    def add(self, x: Tensor, residual: Tensor | None) -> Tensor:
        rows = x.shape[0]
        out = Output.of(self.device, rows, self.width, self.group)
        constants = Parts.of(x), self.width, self.eps, self.tile
        self.device.launch(rms_norm, (rows,), self.tile, x, residual, self.weight, *out, *constants)
        return out.values
