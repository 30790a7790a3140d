"""The second half of the experts in one kernel: activate and quantise once, then stream the weights past."""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.weight_formats.packing import GRAIN, Packing
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.activations import SCALE_FLOOR, Parts
from fourstroke.worker.kernels.triton.jit import follow, kernel, padded
from fourstroke.worker.kernels.triton.linear import load_activated
from fourstroke.worker.kernels.triton.matmul import Matrices
from fourstroke.worker.kernels.triton.numerics import along, oriented_product, quantise, widen
from fourstroke.worker.kernels.triton.packed import load_row_gains, load_widened
from fourstroke.worker.kernels.triton.schedule import Schedule, find_members


@dataclass(frozen=True)
class _DownShape:
    """A program takes `groups` groups of an expert's `width` channels, for `span` of its `hidden` outputs."""

    hidden: int
    width: int
    group: int
    groups: int
    slices: int
    span: int
    block_outputs: int
    quantised: bool
    slots: int
    padded_slots: int
    packing: Packing | None


@kernel
def project_down(
    gate_up: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    rows: int,
    P: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Projects gate_up [pairs, 2 * width] to out [pairs, slices, hidden]."""
    follow()
    LEFT: tl.constexpr = TILE.tokens_left and S.packing is None
    RIGHT: tl.constexpr = not LEFT
    GROUPS: tl.constexpr = S.groups
    SPANS: tl.constexpr = S.hidden // S.span
    K: tl.constexpr = S.packing
    DTYPE: tl.constexpr = out.dtype.element_ty
    index, first_output = tl.program_id(0) // SPANS, tl.program_id(0) % SPANS * S.span
    expert, real, members = find_members(tiles, pairs, index, rows, S.slots, S.padded_slots, TILE.rows)
    if expert < 0:
        return
    first_group = tl.program_id(1) * GROUPS
    channels = first_group * S.group + tl.arange(0, S.group)[None, :]
    gate_up += members[:, None] * P.row_stride + channels
    inner: tl.tuple = ()
    scales: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        values = load_activated(gate_up + group * S.group, real[:, None], S.width, P)
        if S.quantised:
            codes, scale = quantise(values, SCALE_FLOOR, w.dtype.element_ty)
            inner, scales = inner + (codes,), scales + (scale,)  # noqa: RUF005 - Triton cannot unpack
        else:
            inner += (values.to(DTYPE),)

    out += along((members * S.slices + tl.program_id(1)) * S.hidden, LEFT)
    if K is None:
        w += expert * (S.hidden * S.width) + tl.arange(0, TILE.columns)[:, None] * S.width + channels
    else:
        w += (expert * S.hidden + tl.arange(0, TILE.columns)) * K.words
        w_scales += expert * (S.hidden * K.table_rows) + tl.arange(0, TILE.columns)
    for offset in tl.range(0, S.span, TILE.columns, num_stages=TILE.stages):
        first = first_output + offset
        total = tl.full((TILE.rows, TILE.columns) if LEFT else (TILE.columns, TILE.rows), 0, tl.float32)
        for group in tl.static_range(GROUPS):
            if K is None:
                weights = tl.load(w + first * S.width + group * S.group)
            else:
                weights = load_widened(
                    w + first * K.words, w_scales + first, first_group + group, S.hidden, K, DTYPE
                )
            if w_scales is None or K is not None:
                total = oriented_product(inner[group], weights, total, LEFT)
            else:
                block_row = (expert * S.hidden + first) // S.block_outputs
                gain = tl.load(w_scales + block_row * (S.width // S.group) + first_group + group)
                if S.quantised:
                    gain = gain * along(scales[group], LEFT)
                else:
                    weights = widen(weights, DTYPE)
                total += oriented_product(inner[group], weights, None, LEFT) * gain
        if K is not None:
            total *= load_row_gains(w_scales + first, S.hidden, K)
        tl.store(out + along(first + tl.arange(0, TILE.columns), RIGHT), total, mask=along(real, LEFT))


class FusedDown:
    def __init__(self, device: Device, matrices: Matrices, tile: Tile, shape: _DownShape) -> None:
        self.device = device
        self.matrices = matrices
        self.tile = tile
        self.shape = shape

    @classmethod
    def of(cls, device: Device, matrices: Matrices, tile: Tile, slots: int) -> "FusedDown | None":
        """None if the tile does not fit these matrices.

        A program holds `depth_bytes` of each row. Wider experts are cut into slices, each with an output of
        its own, which only few rows can afford.
        """
        (_, hidden, width), packing = matrices.shape, matrices.packing
        quantised, scaled = matrices.activation_group(device) > 0, matrices.is_fp8
        depth = tile.depth_bytes // (1 if quantised else device.dtype.itemsize)
        if packing:
            depth = max(depth, GRAIN)
        group = GRAIN if packing else matrices.block[1] if scaled else min(padded(width), depth)
        block_outputs = matrices.block[0] if scaled else tile.columns
        if width % group or group > depth or hidden % block_outputs or block_outputs % tile.columns:
            return None
        groups = next(count for count in range(depth // group, 0, -1) if width % (count * group) == 0)
        slices = width // (groups * group)
        if slices > tile.slices:
            return None
        span = next(span for span in range(tile.span, 0, -tile.columns) if hidden % span == 0)
        sizes = hidden, width, group, groups, slices, span, block_outputs
        return cls(device, matrices, tile, _DownShape(*sizes, quantised, slots, padded(slots, 1), packing))

    def __call__(self, gate_up: Tensor, schedule: Schedule) -> Tensor:
        shape = self.shape
        out = self.device.empty(gate_up.shape[0], shape.slices, shape.hidden)
        self.device.launch(
            project_down, (schedule.programs * (shape.hidden // shape.span), shape.slices), self.tile,
            gate_up, self.matrices.values, self.matrices.scales, out, schedule.tiles, schedule.pairs,
            schedule.rows, Parts.of(gate_up), shape, self.tile,
        )  # fmt: skip
        return out
