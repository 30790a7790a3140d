"""Linear layers and gated MLPs: the matmul, with what prepares its input and sums its output."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.activations import (
    Operand,
    Parts,
    Quantised,
    load_sums,
    store_quantised,
)
from fourstroke.worker.kernels.triton.cublas import cublas_product
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, helper, kernel
from fourstroke.worker.kernels.triton.matmul import Matrices, Product, tiles_for
from fourstroke.worker.kernels.weights import MlpWeights

LEAST_SLICE = 512  # inputs; a thinner slice costs more to sum than it saves
LEAST_TO_SUM = 4096  # inputs; slicing fewer does not repay a launch to sum the slices
ROW_TILE = Tile(columns=1024)


@helper
def load_activated(gates: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """silu(gate) * up, for rows of [gate | up] that are each WIDTH wide."""
    gate = load_sums(gates, mask, P)
    return gate * tl.sigmoid(gate) * load_sums(gates + WIDTH, mask, P)


@kernel
def prepare_rows(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    GROUP: tl.constexpr,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Activate if GATED; then, given `scales`, quantise."""
    follow()
    rows, first = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * TILE.columns
    columns = first + tl.arange(0, TILE.columns)[None, :]
    x += rows[:, None] * P.row_stride + columns
    values = load_activated(x, columns < WIDTH, WIDTH, P) if GATED else load_sums(x, columns < WIDTH, P)
    if scales is None:
        tl.store(out + rows[:, None] * WIDTH + columns, values, mask=columns < WIDTH)
    else:
        store_quantised(values, out, scales, scale_stride, rows, rows >= 0, first, WIDTH, GROUP)


@kernel
def combine(
    parts: tl.tensor,
    weights: tl.tensor,
    extra: tl.tensor,
    out: tl.tensor,
    SLOTS: tl.constexpr,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add up a row's SLOTS results, each of which may be in parts, and `extra`."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    inside = columns < WIDTH
    total = tl.full((TILE.columns,), 0, tl.float32)
    if extra is not None:
        total += tl.load(extra + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    for slot in tl.static_range(SLOTS):
        starts = parts + (row * SLOTS + slot) * P.row_stride + columns
        if weights is None:
            total += load_sums(starts, inside, P)
        else:
            weight = tl.load(weights + row * SLOTS + slot)
            # Another rank's expert weighs nothing, and wrote nothing.
            total += weight * load_sums(starts, columns < tl.where(weight != 0.0, WIDTH, 0), P)
    tl.store(out + row * WIDTH + columns, total, mask=inside)


def prepare(device: Device, x: Tensor, group: int, gated: bool = False) -> Operand:
    """The operand for weights that take FP8 activations in groups of `group`, or plain ones if that is 0."""
    if not gated:
        if not group:
            return Operand(x)
        if isinstance(x, Quantised) and x.operand.group == group:
            return x.operand
    rows, width = x.shape[0], x.shape[-1] // (2 if gated else 1)
    out = Operand.room_for(device, rows, width, group) if group else Operand(device.empty(rows, width))
    tile = ROW_TILE if group <= ROW_TILE.columns else Tile(columns=group)
    device.launch(
        prepare_rows, (rows, ceil_div(width, tile.columns)), tile,
        x, out.values, out.scales, out.values.shape[0], group, Parts.of(x), width, gated, tile,
    )  # fmt: skip
    return out


def sum_parts(
    device: Device, parts: Tensor, out: Tensor, weights: Tensor | None = None, extra: Tensor | None = None
) -> Tensor:
    """Sum [rows, parts, width] into `out`. With `weights` [rows, slots], `parts` has a row for each pair."""
    rows, width = out.shape
    constants = 1 if weights is None else weights.shape[1], Parts.of(parts), width, ROW_TILE
    grid = rows, ceil_div(width, ROW_TILE.columns)
    device.launch(combine, grid, ROW_TILE, parts, weights, extra, out, *constants)
    return out


def count_slices(matrices: Matrices, most: int) -> int:
    """The most slices of the inputs, up to `most`, that are of one width and cut through no block."""
    inputs, grain = matrices.shape[2], max(matrices.block[1], 128)
    counts = range(min(most, inputs // LEAST_SLICE), 1, -1)
    return next((count for count in counts if inputs % (count * grain) == 0), 1)


class Linear:
    def __init__(
        self,
        device: Device,
        matrix: Matrices,
        bias: Tensor | None = None,
        result: torch.dtype | None = None,
        in_parts: bool = False,
    ) -> None:
        """With `in_parts`, a result may be [rows, parts, outputs] in float32, for its reader to sum."""
        self.device = device
        self.matrix = matrix
        self.bias = None if bias is None else bias.to(device.place, torch.float32, copy=True)
        self.result = result or device.dtype
        self.in_parts = in_parts
        self.group = matrix.activation_group(device)
        _, self.outputs, inputs = matrix.shape
        self.products: list[tuple[float, Product]] = []
        for most, tile in tiles_for(device, matrix).matmuls:
            # Few rows and few outputs make too few programs to fill the GPU, so the inputs are sliced too.
            room = tile.waves * device.family.processors // ceil_div(self.outputs, tile.columns)
            slices = count_slices(matrix, room) if in_parts or inputs >= LEAST_TO_SUM else 1
            self.products.append((most, Product(device, matrix, tile, slices)))
        self.cublas = cublas_product(device, matrix, self.result) if bias is None else None

    def __call__(self, x: Tensor, gated: bool = False) -> Tensor:
        """With `gated`, x is [gate | up] and the input is silu(gate) * up."""
        device, rows = self.device, x.shape[0]
        operand = prepare(device, x, self.group, gated)
        if self.cublas and rows > device.tiles.most_without_cublas:
            return self.cublas(operand, rows)
        product = next(product for most, product in self.products if rows <= most)
        if product.slices == 1:
            out = device.empty(rows, self.outputs, dtype=self.result)
        else:
            out = device.empty(rows, product.slices, self.outputs, dtype=torch.float32)
        product(operand, out, range(rows), self.bias)
        if product.slices == 1 or self.in_parts:
            return out
        return sum_parts(device, out, device.empty(rows, self.outputs, dtype=self.result))

    def at_scale(self, x: Tensor) -> Tensor:
        """The same for a caller whose rows are nearly always many, and who so needs only one kernel."""
        rows, operand = x.shape[0], prepare(self.device, x, self.group)
        if self.cublas:
            return self.cublas(operand, rows)
        out = self.device.empty(rows, self.outputs, dtype=self.result)
        self.products[-1][1](operand, out, range(rows), self.bias)
        return out


class Mlp:
    def __init__(self, device: Device, weights: MlpWeights) -> None:
        self.gate_up = Linear(device, Matrices.of(device, weights.gate.above(weights.up)), in_parts=True)
        self.down = Linear(device, Matrices.of(device, weights.down))

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x), gated=True)
