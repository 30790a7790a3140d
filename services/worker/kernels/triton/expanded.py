"""Attention over keys and values expanded for each head (MHA). For a prefill this takes fewer products."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import ForwardBatch, Span
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, kernel, padded
from fourstroke.worker.kernels.triton.latents import LatentEntry, gather_latents
from fourstroke.worker.kernels.triton.linear import Linear
from fourstroke.worker.kernels.triton.numerics import (
    LOG2_E,
    NO_SCORE,
    load_rotated,
    load_rows,
    product,
    store_rows,
)
from fourstroke.worker.kernels.triton.row_groups import whole_tiles

WORD_BITS = 64
GATHER_TILE = Tile(rows=8)
MARK_TILE = Tile(columns=1024)


@dataclass(frozen=True)
class _Widths:
    """Sides of tiles. A key is taken as two powers of two, so that 192 values need no padding."""

    front: int
    back: int  # 0 if the front holds all
    rope: int
    values: int  # not `value`, which a constexpr keeps for itself


@kernel
def mark_topk(
    topk_indices: tl.tensor,
    positions: tl.tensor,
    marks: tl.tensor,
    first_row: int,
    words: int,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    follow()
    index = tl.program_id(0).to(tl.int64)
    ranks = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    real = (ranks < TOP_K) & (ranks <= tl.load(positions + first_row + index))
    picked = tl.load(topk_indices + (first_row + index) * TOP_K + ranks, mask=real, other=0).to(tl.int64)
    bits = tl.full((TILE.columns,), 1, tl.int64) << (picked & 63)
    tl.atomic_or(marks + index * words + (picked >> 6), bits, mask=real, sem="relaxed")


@kernel
def expanded_attention(
    queries: tl.tensor,
    cos_sin: tl.tensor,
    latents: tl.tensor,
    expanded: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    first_row: int,
    words: int,
    QUERY_STRIDE: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One head of one tile of rows. With `marks`, a row sees only the positions whose bits are set."""
    follow()
    DTYPE: tl.constexpr = queries.dtype.element_ty
    tiles += 4 * tl.program_id(0)
    count, first_position, first_line = tl.load(tiles + 1), tl.load(tiles + 2), tl.load(tiles + 3)
    if count == 0:
        return
    head = tl.program_id(1)
    lanes = tl.arange(0, TILE.rows)
    real = lanes < count
    rows = (tl.load(tiles) + tl.minimum(lanes, count - 1)).to(tl.int64)

    queries += rows * QUERY_STRIDE + head * (C.nope_dim + C.rope_dim)
    front = load_rows(queries, real, C.nope_dim, W.front)
    if W.back > 0:
        back = load_rows(queries + W.front, real, C.nope_dim - W.front, W.back)
    cos_sin += rows[:, None] * C.rope_dim
    rope = load_rotated(
        queries + C.nope_dim, real, cos_sin, C.rope_dim, C.interleaved, C.rope_dim, W.rope
    ).to(DTYPE)

    top = tl.full((TILE.rows,), NO_SCORE, tl.float32)
    mass = tl.full((TILE.rows,), 0, tl.float32)
    mixed = tl.full((TILE.rows, W.values), 0, tl.float32)
    for start in tl.range(0, first_position + count, TILE.columns, disable_licm=True):
        history = start + tl.arange(0, TILE.columns)
        exists = history < first_position + count
        lines = (first_line + history).to(tl.int64)
        keys = expanded + (lines * C.heads + head) * (C.nope_dim + C.value_dim)
        rope_keys = latents + lines * (C.latent_rank + C.rope_dim) + C.latent_rank
        scores = product(rope, tl.trans(load_rows(rope_keys, exists, C.rope_dim, W.rope)), None)
        scores = product(front, tl.trans(load_rows(keys, exists, C.nope_dim, W.front)), scores)
        if W.back > 0:
            scores = product(
                back, tl.trans(load_rows(keys + W.front, exists, C.nope_dim - W.front, W.back)), scores
            )
        if marks is None:
            seen = history[None, :] <= first_position + lanes[:, None]
        else:
            word = tl.load(marks + (rows - first_row) * words + (start >> 6)) >> (start & 63)
            seen = (word[:, None] >> tl.arange(0, TILE.columns)[None, :]) & 1 != 0
        scores = tl.where(seen, scores * (C.softmax_scale * LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(shares, 1)
        values = load_rows(keys + C.nope_dim, exists, C.value_dim, W.values)
        mixed = product(shares.to(DTYPE), values, mixed * fade[:, None])
        top = new_top
    store_rows(out + (rows * C.heads + head) * C.value_dim, real, mixed * (1.0 / mass)[:, None], C.value_dim)


@dataclass
class Expansion:
    """Histories that are expanded together, one after another, and the rows that read them."""

    device: Device
    rows: range
    longest: int
    positions: Tensor  # of each line of history
    slots: Tensor
    tiles: Tensor  # [tiles, 4] int32: a first row, a count, its position, and the line of position 0
    rest: ForwardBatch[Tensor] | None = None  # if the tiles leave out some of `rows`
    _marked: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, device: Device, spans: Sequence[Span]) -> "Expansion":
        """For neighbouring spans."""
        lengths, step = [span.first_position + span.rows for span in spans], device.tiles.expanded.rows
        tiles = [
            (span.first_row + row, min(span.rows - row, step), span.first_position + row, first_line)
            for span, first_line in zip(spans, np.cumsum([0, *lengths]), strict=False)
            for row in range(0, span.rows, step)
        ]
        return cls(
            device,
            range(spans[0].first_row, spans[-1].first_row + spans[-1].rows),
            max(lengths),
            device.upload(np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])),
            device.upload(np.repeat(np.array([span.slot for span in spans], np.int32), lengths)),
            # The longest go first, so that the short ones fill the gaps at the end.
            device.upload(np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32)),
        )

    @classmethod
    def of_new_prompts(cls, device: Device, rows: ForwardBatch[Tensor], top_k: int | None) -> "Expansion":
        """Without spans: for the requests whose whole history is among the step's own rows."""
        count = len(rows.positions)
        longest = min(count, top_k or count)
        tiles, rest = whole_tiles(rows, device.tiles.expanded.rows, fresh_within=longest)
        return cls(device, range(count), longest, rows.positions, rows.slots, tiles, rest)

    def marks(self, topk_indices: Tensor | None, positions: Tensor) -> Tensor | None:
        """[rows, words] int64 with a bit for each picked position; None if every position is picked."""
        if topk_indices is None or self.longest <= topk_indices.shape[1]:
            return None
        if (
            self._marked is None or self._marked[0] is not topk_indices
        ):  # layers that share top-k indices share marks
            words, top_k = ceil_div(self.longest, WORD_BITS), topk_indices.shape[1]
            marks = self.device.empty(len(self.rows), words, dtype=torch.int64).zero_()
            grid = len(self.rows), ceil_div(top_k, MARK_TILE.columns)
            self.device.launch(
                mark_topk,
                grid,
                MARK_TILE,
                topk_indices,
                positions,
                marks,
                self.rows.start,
                words,
                top_k,
                MARK_TILE,
            )
            self._marked = topk_indices, marks
        return self._marked[1]


class ExpandedAttention:
    def __init__(self, device: Device, config: AttentionConfig, entry: LatentEntry, up: Linear) -> None:
        self.device = device
        self.config = config
        self.entry = entry
        self.up = up
        front = padded(config.nope_dim // 2 + 1)
        back = padded(config.nope_dim - front) if config.nope_dim > front else 0
        self.widths = _Widths(front, back, entry.padded_rope, padded(config.value_dim))

    def __call__(
        self,
        queries: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
        expansion: Expansion,
        out: Tensor,
    ) -> None:
        device, config, tile = self.device, self.config, self.device.tiles.expanded
        count, tables = len(expansion.positions), rows.block_tables
        latents = device.empty(count, config.latent_rank + config.rope_dim)
        arrays = cache, latents, expansion.positions, expansion.slots, tables, tables.stride(0)
        grid = (ceil_div(count, GATHER_TILE.rows),)
        device.launch(gather_latents, grid, GATHER_TILE, *arrays, count, config, self.entry, GATHER_TILE)
        expanded = self.up.at_scale(latents[:, : config.latent_rank])

        marks = expansion.marks(topk_indices, rows.positions)
        device.launch(
            expanded_attention,
            (len(expansion.tiles), config.heads),
            tile,
            *(queries, cos_sin, latents, expanded, marks, out, expansion.tiles),
            *(expansion.rows.start, 0 if marks is None else marks.shape[1]),
            *(queries.stride(0), config, self.widths, tile),
        )
