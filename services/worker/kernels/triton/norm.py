"""RMS norm, with or without the residual add."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.kernels.interface import Norm
from fourstroke.worker.kernels.triton.device import Device, kernel, padded
from fourstroke.worker.kernels.triton.families import Tile


@kernel
def rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE.columns)
    inside = columns < WIDTH
    values = tl.load(x + row * X_STRIDE + columns, mask=inside, other=0.0)
    if residual is not None:
        stream = residual + row * WIDTH + columns
        total = values.to(tl.float32) + tl.load(stream, mask=inside, other=0.0).to(tl.float32)
        values = total.to(values.dtype)
        tl.store(stream, values, mask=inside)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    tl.store(out + row * WIDTH + columns, values * tl.load(weight + columns, mask=inside), mask=inside)


class TritonNorm(Norm[Tensor]):
    def __init__(self, device: Device, weight: Tensor, eps: float) -> None:
        self.device = device
        self.weight = weight.to(device.place, torch.float32, copy=True)
        self.eps = eps
        columns = padded(len(weight))
        self.tile = Tile(columns=columns, warps=min(max(columns // 512, 1), 8))

    def __call__(self, x: Tensor) -> Tensor:
        return self.add(x, None)

    def add(self, x: Tensor, residual: Tensor | None) -> Tensor:
        rows, width = x.shape
        out = self.device.empty(rows, width)
        constants = x.stride(0), width, self.eps, self.tile
        self.device.launch(rms_norm, (rows,), self.tile, x, residual, self.weight, out, *constants)
        return out
