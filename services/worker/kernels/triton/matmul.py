"""The one matmul kernel: plain, block-FP8 or packed weights; one matrix, or one for each head or expert."""

import math
from dataclasses import dataclass, field

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile, Tiles
from fourstroke.worker.config.formats import round_up
from fourstroke.worker.config.weight_formats.packing import GRAIN, Packing, fits_a_tile
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.activations import Operand
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, kernel, padded, prefetch
from fourstroke.worker.kernels.triton.numerics import along, oriented_product, widen
from fourstroke.worker.kernels.triton.packed import multiply_packed
from fourstroke.worker.kernels.triton.repacking import pack, packing_for
from fourstroke.worker.kernels.triton.schedule import Schedule, find_members
from fourstroke.worker.kernels.weights import Weight

BAND = tl.constexpr(8)  # row tiles that run together, so that they share weights in the L2 cache
MOST_PREFETCHED_BYTES = 24 << 20  # more would push itself out of the L2 cache


@dataclass(frozen=True)
class Matrices:
    """Weights on the device: [matrices, outputs, inputs] with any strides, for each head or expert."""

    values: Tensor
    scales: Tensor | None = None  # [matrices, output blocks, input blocks] float32
    block: tuple[int, int] = (1, 1)
    packing: Packing | None = None  # if there is one, `values` holds its words and `scales` its table

    @classmethod
    def of(cls, device: Device, weight: Weight, dtype: torch.dtype | None = None) -> "Matrices":
        """One matrix. Codes stay codes unless their blocks are of a width that no tile fits."""
        if packing := packing_for(weight, device.dtype):
            words, table = pack(weight, packing, device.place, device.dtype)
            return cls(words[None], table[None], packing=packing)
        if weight.scales is None or weight.packed or not fits_a_tile(weight.block[1]):
            return cls(weight.dense().to(device.place, dtype or device.dtype, copy=True).contiguous()[None])
        codes = weight.values.view(device.codes).to(device.place, copy=True).contiguous()
        return cls(codes[None], weight.scales.to(device.place, copy=True).contiguous()[None], weight.block)

    @property
    def shape(self) -> tuple[int, int, int]:
        count, outputs, width = self.values.shape
        return count, outputs, self.packing.inputs if self.packing else width

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None and self.packing is None

    def activation_group(self, device: Device) -> int:
        """The inputs under one scale if these weights multiply FP8 activations, or else 0."""
        return self.block[1] if self.is_fp8 and device.quantises else 0


@dataclass(frozen=True)
class _ProductShape:
    """Sizes, and strides in elements. A group is a head, or a slice of the inputs."""

    outputs: int
    inputs: int  # of one group
    groups: int
    depth: int  # inputs per step
    block_outputs: int
    block_inputs: int
    slots: int  # pairs of each row, under a schedule
    padded_slots: int
    pairs_per_x_row: int
    x_row: int
    x_group: int
    w_expert: int
    w_group: int
    w_output: int
    w_input: int
    w_scale_expert: int
    w_scale_output: int
    prefetch_bytes: int  # of each output's weights
    packing: Packing | None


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
    x_scale_stride: int,
    first_row: int,
    rows: int,
    row_tiles: int,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of out [rows or pairs, groups, outputs]."""
    LEFT: tl.constexpr = TILE.tokens_left and S.packing is None
    RIGHT: tl.constexpr = not LEFT
    PER_BAND: tl.constexpr = BAND * ((S.outputs + TILE.columns - 1) // TILE.columns)
    band, within = tl.program_id(0) // PER_BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(row_tiles - band * BAND, BAND)
    row_tile, first_output = band * BAND + within % height, within // height * TILE.columns
    group = tl.program_id(1).to(tl.int64)
    outputs = first_output + tl.arange(0, TILE.columns)
    wanted = outputs < S.outputs
    # Lanes past the last output or row read one that exists, so that the loop needs few masks.
    w_rows = outputs if S.outputs % TILE.columns == 0 else tl.where(wanted, outputs, 0)
    w_starts = group * S.w_group + w_rows.to(tl.int64) * S.w_output
    if S.prefetch_bytes > 0 and row_tile == 0:
        prefetch(w + w_starts, S.prefetch_bytes)
    follow()

    if pairs is None:
        lanes = row_tile * TILE.rows + tl.arange(0, TILE.rows)
        real = lanes < rows
        out_rows = (first_row + tl.where(real, lanes, 0)).to(tl.int64)
        x_rows = out_rows
    else:
        expert, real, out_rows = find_members(
            tiles, pairs, row_tile, rows, S.slots, S.padded_slots, TILE.rows
        )
        if expert < 0:
            return
        x_rows = out_rows // S.pairs_per_x_row
        w += expert * S.w_expert
        if w_scales is not None:
            w_scales += expert * S.w_scale_expert

    if S.packing is not None:
        x += group * S.x_group + x_rows * S.x_row
        total = multiply_packed(x, real, w + w_starts, w_scales + w_rows, S, TILE)
    else:
        steps = tl.arange(0, S.depth)[None, :]
        x += group * S.x_group + x_rows[:, None] * S.x_row + steps
        w += w_starts[:, None] + steps * S.w_input
        total = tl.full((TILE.rows, TILE.columns) if LEFT else (TILE.columns, TILE.rows), 0, tl.float32)
        for start in tl.range(0, S.inputs, S.depth, num_stages=TILE.stages):
            if S.inputs % S.depth != 0:
                tokens = tl.load(x + start, mask=start + steps < S.inputs, other=0.0)
                weights = tl.load(w + start * S.w_input, mask=start + steps < S.inputs, other=0.0)
            else:
                tokens = tl.load(x + start) if LEFT else tl.load(x + start, mask=real[:, None], other=0.0)
                weights = tl.load(w + start * S.w_input)
            if w_scales is None:
                total = oriented_product(tokens.to(weights.dtype), weights, total, LEFT)
            else:
                block = (tl.program_id(1) * S.inputs + start) // S.block_inputs
                if S.block_outputs % TILE.columns == 0:
                    scale = tl.load(w_scales + first_output // S.block_outputs * S.w_scale_output + block)
                else:
                    scale = along(
                        tl.load(w_scales + w_rows // S.block_outputs * S.w_scale_output + block), RIGHT
                    )
                if x_scales is None:
                    weights = widen(weights, tokens.dtype)
                else:
                    scale = scale * along(tl.load(x_scales + block * x_scale_stride + x_rows), LEFT)
                total += oriented_product(tokens, weights, None, LEFT) * scale

    if bias is not None:
        total += along(
            tl.load(bias + outputs, mask=outputs < tl.where(group == 0, S.outputs, 0), other=0.0), RIGHT
        )
    out += along((out_rows * S.groups + group) * S.outputs, LEFT) + along(outputs, RIGHT)
    tl.store(out, total, mask=along(real, LEFT) & along(wanted, RIGHT))


def tiles_for(device: Device, matrices: Matrices) -> Tiles:
    if device.dtype == torch.float32 or matrices.values.dtype == torch.float32:
        return device.family.float32_tiles
    return device.family.packed_tiles if matrices.packing else device.tiles


@dataclass
class Product:
    """Some matrices under one tile. Each row meets every head, or the experts that a schedule names.

    With `slices`, the inputs are cut too, and the output holds a partial sum for each slice.
    """

    device: Device
    matrices: Matrices
    tile: Tile
    slices: int = 1
    head_stride: int = 0  # between the heads' inputs in a row, if there are heads
    slots: int = 0  # pairs of each row, if there are experts
    x_by_pair: bool = False  # the input has a row for each pair
    _shapes: dict[int, _ProductShape] = field(default_factory=dict)  # by the stride of the input's rows

    def __call__(self, x: Operand, out: Tensor, rows: range | Schedule, bias: Tensor | None = None) -> None:
        tile, matrices, x_row = self.tile, self.matrices, x.values.stride(0)
        shape = self._shapes.get(x_row) or self._shapes.setdefault(x_row, self._shape(x.values))
        if isinstance(rows, range):
            tiles, pairs, first_row, count = None, None, rows.start, len(rows)
            row_tiles = ceil_div(count, tile.rows)
        else:
            (tiles, pairs, count, row_tiles), first_row = rows, 0
        self.device.launch(
            matmul, (row_tiles * ceil_div(shape.outputs, tile.columns), shape.groups), tile,
            x.values, x.scales, matrices.values, matrices.scales, bias, out, tiles, pairs,
            0 if x.scales is None else x.scales.stride(0), first_row, count, row_tiles, shape, tile,
        )  # fmt: skip

    def _shape(self, x: Tensor) -> _ProductShape:
        values, scales, block = self.matrices.values, self.matrices.scales, self.matrices.block
        count, outputs, inputs = self.matrices.shape
        inputs, stored_inputs = inputs // self.slices, values.shape[2] // self.slices
        return _ProductShape(
            outputs=outputs,
            inputs=inputs,
            groups=count if self.head_stride else self.slices,
            depth=self._depth(x, inputs),
            block_outputs=block[0],
            block_inputs=block[1],
            slots=self.slots,
            padded_slots=padded(self.slots, 1) if self.slots else 0,
            pairs_per_x_row=1 if self.x_by_pair else self.slots,
            x_row=x.stride(0),
            x_group=self.head_stride or inputs,
            w_expert=values.stride(0) if self.slots else 0,
            w_group=values.stride(0) if self.head_stride else stored_inputs * values.stride(2),
            w_output=values.stride(1),
            w_input=values.stride(2),
            w_scale_expert=scales.stride(0) if scales is not None and self.slots else 0,
            w_scale_output=0 if scales is None else scales.stride(1),
            prefetch_bytes=self._prefetch_bytes(stored_inputs),
            packing=self.matrices.packing,
        )

    def _depth(self, x: Tensor, inputs: int) -> int:
        matrices, depth_bytes = self.matrices, self.tile.depth_bytes
        if matrices.packing:
            return math.gcd(max(depth_bytes // x.itemsize, GRAIN), round_up(inputs, GRAIN))
        depth = depth_bytes // max(x.itemsize, matrices.values.itemsize)
        return (
            min(depth, padded(inputs, 32), matrices.block[1])
            if matrices.is_fp8
            else min(depth, padded(inputs))
        )

    def _prefetch_bytes(self, inputs: int) -> int:
        """A kernel that starts early fetches its weights while the one before it runs."""
        values, size = self.matrices.values, self.matrices.values.itemsize
        aligned = not any(
            each * size % 16 for each in (inputs, values.storage_offset(), *values.stride()[:2])
        )
        whole_rows = values.stride(2) == 1 and aligned and values.numel() * size <= MOST_PREFETCHED_BYTES
        early = self.device.family.pdl and not self.slots and not self.tile.tokens_left
        return inputs * size if early and whole_rows else 0


class HeadProduct:
    """A matrix for each head of attention."""

    def __init__(self, device: Device, matrices: Matrices, head_stride: int) -> None:
        self._products = [
            (most, Product(device, matrices, tile, head_stride=head_stride))
            for most, tile in device.tiles.matmuls
        ]

    def __call__(self, x: Tensor, out: Tensor, rows: range) -> None:
        product = next(product for most, product in self._products if len(rows) <= most)
        product(Operand(x), out, rows)
