"""The one matmul kernel: plain or block-FP8 weights; one matrix, or one for each head or expert."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.kernels.triton.device import Device, ceil_div, kernel, padded
from fourstroke.worker.kernels.triton.families import Tile, Tiles
from fourstroke.worker.kernels.triton.numerics import product, widen
from fourstroke.worker.weights import Weight

BAND = tl.constexpr(8)  # row tiles that run together, so that they share weights in the L2 cache


class Operand(NamedTuple):
    """Activations [rows, groups, inputs], or E4M3 codes with scales [rows, groups, inputs / block]."""

    values: Tensor
    scales: Tensor | None = None


class Schedule(NamedTuple):
    """Rows sorted by expert. A pair is row * chosen + rank, and numbers a row of the output."""

    tiles: Tensor  # [tiles, 3] int32: expert, first index into `pairs`, count; spare tiles count 0
    pairs: Tensor  # int32
    pairs_per_row: int  # of the operand


@dataclass(frozen=True)
class Matrices:
    """Weights on the device, [groups, outputs, inputs] with any strides."""

    values: Tensor
    scales: Tensor | None = None  # [groups, output blocks, input blocks] float32
    block: tuple[int, int] = (1, 1)

    @classmethod
    def of(cls, device: Device, weight: Weight, dtype: torch.dtype | None = None) -> "Matrices":
        """One group. FP8 stays FP8 unless its blocks are of a width that no tile fits."""
        if weight.scales is None or weight.block[1] != padded(weight.block[1], 32):
            return cls(weight.dense().to(device.place, dtype or device.dtype, copy=True).contiguous()[None])
        codes = weight.values.view(device.codes).to(device.place, copy=True).contiguous()
        return cls(codes[None], weight.scales.to(device.place, copy=True).contiguous()[None], weight.block)


@dataclass(frozen=True)
class _Shape:
    """Sizes, and strides in elements."""

    outputs: int
    inputs: int
    depth: int  # inputs per step
    block_outputs: int
    block_inputs: int
    pairs_per_row: int
    x_row: int
    x_group: int
    out_row: int
    out_group: int
    w_group: int
    w_output: int
    w_input: int
    x_scale_row: int
    x_scale_group: int
    w_scale_group: int
    w_scale_output: int


@kernel
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    first_row: int,
    rows: int,
    row_tiles: int,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes w @ x.T: with the weights on the left, even one token fills a warpgroup's 64 rows."""
    PER_BAND: tl.constexpr = BAND * ((S.outputs + TILE.columns - 1) // TILE.columns)
    band, within = tl.program_id(0) // PER_BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(row_tiles - band * BAND, BAND)
    row_tile, first_output = band * BAND + within % height, within // height * TILE.columns

    lanes = tl.arange(0, TILE.rows)
    group = tl.program_id(1).to(tl.int64)
    if tiles is None:
        matrix = group
        real = row_tile * TILE.rows + lanes < rows
        out_rows = (first_row + row_tile * TILE.rows + lanes).to(tl.int64)
        x_rows = out_rows
    else:
        count = tl.load(tiles + 3 * row_tile + 2)
        if count == 0:
            return
        matrix = tl.load(tiles + 3 * row_tile).to(tl.int64)
        real = lanes < count
        members = tl.load(pairs + tl.load(tiles + 3 * row_tile + 1) + lanes, mask=real, other=0)
        out_rows, x_rows = members.to(tl.int64), (members // S.pairs_per_row).to(tl.int64)

    outputs = first_output + tl.arange(0, TILE.columns)
    wanted = outputs < S.outputs
    steps = tl.arange(0, S.depth)
    x += group * S.x_group + x_rows[None, :] * S.x_row + steps[:, None]
    w += matrix * S.w_group + outputs[:, None].to(tl.int64) * S.w_output + steps[None, :] * S.w_input
    if x_scales is not None:
        x_scales += group * S.x_scale_group + x_rows * S.x_scale_row
    if w_scales is not None:
        w_scales += matrix * S.w_scale_group

    total = tl.full((TILE.columns, TILE.rows), 0, tl.float32)
    for start in tl.range(0, S.inputs, S.depth, num_stages=TILE.stages):
        x_mask, w_mask = real[None, :], wanted[:, None]
        if S.inputs % S.depth != 0:
            x_mask = x_mask & (start + steps < S.inputs)[:, None]
            w_mask = w_mask & (start + steps < S.inputs)[None, :]
        right = tl.load(x + start, mask=x_mask, other=0.0)
        left = tl.load(w + start * S.w_input, mask=w_mask, other=0.0)
        if w_scales is None:
            total = product(left, right.to(left.dtype), total)
        else:
            block = start // S.block_inputs
            if S.block_outputs % TILE.columns == 0:
                scale = tl.load(w_scales + first_output // S.block_outputs * S.w_scale_output + block)
            else:
                scale_rows = outputs // S.block_outputs * S.w_scale_output
                scale = tl.load(w_scales + scale_rows + block, mask=wanted, other=0.0)[:, None]
            if x_scales is None:
                left = widen(left, right.dtype)
            else:
                scale = scale * tl.load(x_scales + block, mask=real, other=0.0)[None, :]
            total = tl.fma(product(left, right, None), scale, total)

    if bias is not None:
        total += tl.load(bias + outputs, mask=wanted, other=0.0)[:, None]
    out += group * S.out_group + out_rows[None, :] * S.out_row + outputs[:, None]
    tl.store(out, total, mask=wanted[:, None] & real[None, :])


def tiles_for(device: Device, matrices: Matrices) -> Tiles:
    return device.family.float32_tiles if matrices.values.dtype == torch.float32 else device.tiles


def choose_tile(tiles: Tiles, rows: int) -> Tile:
    return next((tile for most, tile in tiles.small_matmuls if rows <= most), tiles.matmul)


def multiply(
    device: Device,
    x: Operand,
    matrices: Matrices,
    out: Tensor,
    tile: Tile,
    rows: range | Schedule,
    bias: Tensor | None = None,
) -> None:
    """out[row, group] = matrices[group] @ x[row, group]; under a schedule, x and out have one group."""
    values, scales = matrices.values, matrices.scales
    _, outputs, inputs = values.shape
    least = 32 if scales is not None else 16
    depth = min(
        tile.depth_bytes // max(x.values.element_size(), values.element_size()), padded(inputs, least)
    )
    if scales is not None:
        depth = min(depth, matrices.block[1])
    shape = _Shape(
        outputs,
        inputs,
        depth,
        *matrices.block,
        rows.pairs_per_row if isinstance(rows, Schedule) else 1,
        *_strides(x.values),
        *_strides(out),
        *_strides(values),
        values.stride(2),
        *_strides(x.scales),
        *_strides(scales),
    )
    work: tuple[Tensor | None, Tensor | None, int, int]
    if isinstance(rows, Schedule):
        row_tiles = len(rows.tiles)
        work = rows.tiles, rows.pairs, 0, 0
    else:
        row_tiles = ceil_div(len(rows), tile.rows)
        work = None, None, rows.start, len(rows)
    grid = row_tiles * ceil_div(outputs, tile.columns), out.shape[1]
    device.launch(matmul, grid, tile, *x, values, scales, bias, out, *work, row_tiles, shape, tile)


def _strides(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.stride(0), tensor.stride(1))
