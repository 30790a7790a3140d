"""Linear layers and gated MLPs: the matmul, with what prepares its input and sums its output."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.kernels.triton.device import Device, ceil_div, kernel
from fourstroke.worker.kernels.triton.families import Tile
from fourstroke.worker.kernels.triton.matmul import Matrices, Operand, choose_tile, multiply, tiles_for
from fourstroke.worker.kernels.triton.numerics import quantise
from fourstroke.worker.weights import MlpWeights

ACTIVATION_SCALE_FLOOR = tl.constexpr(1e-12)
LEAST_SLICE = 512  # inputs; a thinner slice costs more to sum than it saves
ROW_TILE = Tile(columns=1024)


@kernel
def prepare_rows(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """silu(gate) * up if GATED; then, given `scales`, E4M3 with a scale for each GROUP of a row."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = columns < WIDTH
    x += row * X_STRIDE + columns
    values = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    if GATED:
        values = values * tl.sigmoid(values) * tl.load(x + WIDTH, mask=inside, other=0.0).to(tl.float32)
    if scales is not None:
        values, scale = quantise(values, ACTIVATION_SCALE_FLOOR, out.dtype.element_ty)
        tl.store(scales + row * ((WIDTH + GROUP - 1) // GROUP) + groups, scale, mask=groups * GROUP < WIDTH)
    tl.store(out + row * WIDTH + columns, values, mask=inside)


@kernel
def combine(
    parts: tl.tensor,
    weights: tl.tensor,
    extra: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXTRA_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    inside = columns < WIDTH
    total = tl.full((TILE.columns,), 0, tl.float32)
    if extra is not None:
        total += tl.load(extra + row * EXTRA_STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    for part in tl.static_range(PARTS):
        written = inside
        if weights is not None:
            weight = tl.load(weights + row * PARTS + part)
            # Another rank's expert weighs nothing, and wrote nothing.
            written = columns < tl.where(weight != 0.0, WIDTH, 0)
        values = tl.load(parts + (row * PARTS + part) * WIDTH + columns, mask=written, other=0.0)
        values = values.to(tl.float32)
        if weights is not None:
            values *= weight
        total += values
    tl.store(out + row * WIDTH + columns, total, mask=inside)


def prepare(device: Device, x: Tensor, matrices: Matrices, gated: bool) -> Operand:
    """The operand that `matrices` take. Without FP8 tensor cores, or in float32, only weights are FP8."""
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    quantised = matrices.scales is not None and device.family.fp8 and device.dtype != torch.float32
    if not (quantised or gated):
        return Operand(x[:, None])
    group = matrices.block[1] if quantised else ROW_TILE.columns
    groups = max(ROW_TILE.columns // group, 1)
    out = device.empty(rows, 1, width, dtype=device.codes if quantised else None)
    scales = device.empty(rows, 1, ceil_div(width, group), dtype=torch.float32) if quantised else None
    grid = rows, ceil_div(width, group * groups)
    device.launch(prepare_rows, grid, ROW_TILE, x, out, scales, x.stride(0), width, gated, group, groups)
    return Operand(out, scales)


def sum_parts(
    device: Device, parts: Tensor, weights: Tensor | None, extra: Tensor | None, out: Tensor
) -> None:
    """Sum [rows, parts, width] in a fixed order. `extra` is added too: one row for all, or one for each."""
    rows, count, width = parts.shape
    constants = count, width, width if extra is not None and extra.ndim == 2 else 0, ROW_TILE
    grid = rows, ceil_div(width, ROW_TILE.columns)
    device.launch(combine, grid, ROW_TILE, parts, weights, extra, out, *constants)


class Linear:
    def __init__(
        self, device: Device, matrix: Matrices, bias: Tensor | None = None, result: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.matrix = matrix
        self.bias = None if bias is None else bias.to(device.place, torch.float32, copy=True)
        self.result = result
        self.tiles = tiles_for(device, matrix)
        # Few rows and few outputs make too few programs to fill the GPU, so the inputs are sliced too.
        self.slices = self._count_slices()
        self.sliced = Matrices(
            self._slice(matrix.values[0]).transpose(0, 1),
            None if matrix.scales is None else self._slice(matrix.scales[0]).transpose(0, 1),
            matrix.block,
        )

    def __call__(self, x: Tensor, gated: bool = False) -> Tensor:
        """With `gated`, x is [gate | up] and the input is silu(gate) * up."""
        device, rows, outputs = self.device, len(x), self.matrix.values.shape[1]
        operand = prepare(device, x, self.matrix, gated)
        tile = choose_tile(self.tiles, rows)
        out = device.empty(rows, outputs, dtype=self.result)
        if self.slices == 1 or tile is self.tiles.matmul:
            multiply(device, operand, self.matrix, out[:, None], tile, range(rows), self.bias)
            return out
        scales = None if operand.scales is None else self._slice(operand.scales[:, 0])
        parts = device.empty(rows, self.slices, outputs, dtype=torch.float32)
        multiply(
            device, Operand(self._slice(operand.values[:, 0]), scales), self.sliced, parts, tile, range(rows)
        )
        sum_parts(device, parts, None, self.bias, out)
        return out

    def _count_slices(self) -> int:
        _, outputs, inputs = self.matrix.values.shape
        programs = ceil_div(outputs, choose_tile(self.tiles, 1).columns)
        most = min(2 * self.device.family.processors // programs, inputs // LEAST_SLICE)
        grain = max(self.matrix.block[1], 128)
        return next((count for count in range(most, 1, -1) if inputs % (count * grain) == 0), 1)

    def _slice(self, tensor: Tensor) -> Tensor:
        """[rows, width] as [rows, slices, width / slices], with the same strides for one row as for many."""
        width = tensor.shape[1] // self.slices
        return tensor.as_strided((len(tensor), self.slices, width), (tensor.stride(0), width, 1))


class Mlp:
    def __init__(self, device: Device, weights: MlpWeights) -> None:
        self.gate_up = Linear(device, Matrices.of(device, weights.gate.above(weights.up)))
        self.down = Linear(device, Matrices.of(device, weights.down))

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x), gated=True)
