"""Grouped-query attention, straight from pages of [kv_heads, keys and values, block_size, dim].

A program's lines are the queries that share a key head: those of one row in a decode, and of several
consecutive rows in a prefill. When programs are few, each history is split among several and merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import KIB, Tile
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import ForwardBatch, GroupedAttention
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, helper, kernel, padded
from fourstroke.worker.kernels.triton.merging import MERGE_TILE, MOST_PARTS, merge_attention
from fourstroke.worker.kernels.triton.numerics import (
    LOG2_E,
    NO_SCORE,
    load_rows,
    locate,
    locate_rows,
    paging,
    partners,
    product,
    rotate,
    store_rows,
)
from fourstroke.worker.kernels.triton.row_groups import whole_tiles

KEY_TILE_BYTES = 16 * KIB  # with its values and a second stage, this fits the smallest shared memory
PROGRAMS_PER_PROCESSOR = 2


@dataclass(frozen=True)
class _HeadSizes:
    heads: int
    kv_heads: int
    group: int
    dim: int
    padded_dim: int
    scale: float
    eps: float


@helper
def _load_heads(
    starts: tl.tensor, real: tl.tensor, norm: tl.tensor, cos_sin: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """Float32 heads from a pointer for each: normalised, given a `norm`, and rotated."""
    columns = tl.arange(0, H.padded_dim)[None, :]
    others, inside = partners(columns, H.dim, False), columns < H.dim
    own = load_rows(starts, real, H.dim, H.padded_dim).to(tl.float32)
    partner = tl.load(starts[:, None] + others, mask=real[:, None] & inside, other=0.0).to(tl.float32)
    if norm is not None:
        gain = tl.rsqrt(tl.sum(own * own, 1) / H.dim + H.eps)[:, None]
        own *= gain * tl.load(norm + columns, mask=inside, other=0.0)
        partner *= gain * tl.load(norm + others)
    return rotate(own, partner, cos_sin[:, None], real, columns, H.dim, False)


@helper
def _key_offsets(
    pages: tl.tensor, places: tl.tensor, kv_head: tl.tensor, H: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """A token's values lie BLOCK_SIZE * dim further on."""
    return ((pages * H.kv_heads + kv_head) * (2 * BLOCK_SIZE) + places) * H.dim


@kernel
def prepare_heads(
    projected: tl.tensor,
    norms: tl.tensor,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    count: int,
    STRIDE: tl.constexpr,
    H: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Normalise and rotate one head of some rows: a query into `queries`, or a key into the cache."""
    follow()
    DTYPE: tl.constexpr = cache.dtype.element_ty
    rows, head = (tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)).to(tl.int64), tl.program_id(1)
    real, pages, places = locate_rows(rows, count, positions, slots, tables, table_width, BLOCK_SIZE)
    projected += rows * STRIDE + head * H.dim
    if norms is not None:
        norms += tl.where(head < H.heads, 0, H.dim)
    rotated = _load_heads(projected, real, norms, cos_sin + rows * H.dim, H).to(DTYPE)
    if head < H.heads:
        store_rows(queries + (rows * H.heads + head) * H.dim, rows < count, rotated, H.dim)
    else:
        keys = cache + _key_offsets(pages, places, head - H.heads, H, BLOCK_SIZE)
        store_rows(keys, real, rotated, H.dim)
        values = load_rows(projected + H.kv_heads * H.dim, real, H.dim, H.padded_dim)
        store_rows(keys + BLOCK_SIZE * H.dim, real, values, H.dim)


@kernel
def grouped_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    first_row: int,
    H: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of rows or, without `tiles`, one row, over one part of its history."""
    follow()
    DTYPE: tl.constexpr = cache.dtype.element_ty
    MEMBERS: tl.constexpr = min(H.group, TILE.rows)  # a larger group takes several programs
    PROGRAMS: tl.constexpr = (H.group + MEMBERS - 1) // MEMBERS
    if tiles is None:
        row, count = first_row + tl.program_id(0), 1
    else:
        row, count = tl.load(tiles + 4 * tl.program_id(0)), tl.load(tiles + 4 * tl.program_id(0) + 1)
        if count == 0:
            return
    lanes, kv_head = tl.arange(0, TILE.rows), tl.program_id(1) // PROGRAMS
    members = tl.program_id(1) % PROGRAMS * MEMBERS + lanes % MEMBERS
    real = (lanes // MEMBERS < count) & (members < H.group)
    rows, heads = (row + lanes // MEMBERS).to(tl.int64), kv_head * H.group + members
    query = load_rows(queries + (rows * H.heads + heads) * H.dim, real, H.dim, H.padded_dim)

    position = tl.load(positions + row)
    share = tl.cdiv(position + count, tl.num_programs(2) * TILE.columns) * TILE.columns
    first = tl.program_id(2) * share
    end = tl.minimum(first + share, position + count)
    last_seen = tl.minimum(position + lanes // MEMBERS, end - 1)
    table = tables + tl.load(slots + row).to(tl.int64) * table_width
    top = tl.full((TILE.rows,), NO_SCORE, tl.float32)
    mass = tl.full((TILE.rows,), 0, tl.float32)
    mixed = tl.full((TILE.rows, H.padded_dim), 0, tl.float32)
    for start in tl.range(first, end, TILE.columns, disable_licm=True):
        history = start + tl.arange(0, TILE.columns)
        exists = history < end
        pages, places = locate(table, history, exists, BLOCK_SIZE)
        keys = cache + _key_offsets(pages, places, kv_head, H, BLOCK_SIZE)
        scores = product(query, tl.trans(load_rows(keys, exists, H.dim, H.padded_dim)), None)
        scores = tl.where(history[None, :] <= last_seen[:, None], scores * (H.scale * LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(shares, 1)
        values = load_rows(keys + BLOCK_SIZE * H.dim, exists, H.dim, H.padded_dim)
        mixed = product(shares.to(DTYPE), values, mixed * fade[:, None])
        top = new_top

    mixed *= (1.0 / tl.maximum(mass, 1e-30))[:, None]
    if tl.num_programs(2) == 1:
        store_rows(out + (rows * H.heads + heads) * H.dim, real, mixed.to(DTYPE), H.dim)
    else:
        lines = ((rows - first_row) * tl.num_programs(2) + tl.program_id(2)) * H.heads + heads
        store_rows(parts + lines * H.dim, real, mixed, H.dim)
        tl.store(log_sums + lines, (top + tl.log2(mass)) / LOG2_E, mask=real)


class Run(NamedTuple):
    """Consecutive rows that one launch takes."""

    rows: range
    tiles: Tensor | None  # [tiles, 4]: a first row, a count, and two unread. None: each row on its own
    batch: ForwardBatch[Tensor]
    splits: bool = True  # merging would overwrite the rows between its tiles


class Tiler:
    """Cuts a step's rows into runs, once for all layers."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._step: tuple[ForwardBatch[Tensor], int] | None = None
        self._runs: list[Run] = []

    def runs(self, rows: ForwardBatch[Tensor], tile_rows: int) -> list[Run]:
        if self._step is None or self._step[0] is not rows or self._step[1] != tile_rows:
            self._step = rows, tile_rows
            self._runs = [run for run in self._plan(rows, tile_rows) if run.rows]
        return self._runs

    def _plan(self, rows: ForwardBatch[Tensor], tile_rows: int) -> Iterator[Run]:
        count = len(rows.positions)
        if not rows.spans and count >= max(self.device.tiles.least_to_tile, tile_rows):
            whole = whole_tiles(rows, tile_rows)
            yield from (
                Run(range(count), None, whole.rest),
                Run(range(count), whole.tiles, rows, splits=False),
            )
            return
        tiles: list[tuple[int, ...]] = []
        first = end = 0
        for span in rows.spans:
            if span.rows == 1:
                continue
            if span.first_row != end:
                yield from self._tiled(range(first, end), tiles, rows)
                yield Run(range(end, span.first_row), None, rows)
                first, tiles = span.first_row, []
            end = span.first_row + span.rows
            tiles += [(row, min(tile_rows, end - row), 0, 0) for row in range(span.first_row, end, tile_rows)]
        yield from self._tiled(range(first, end), tiles, rows)
        yield Run(range(end, count), None, rows)

    def _tiled(self, run: range, tiles: list[tuple[int, ...]], rows: ForwardBatch[Tensor]) -> Iterator[Run]:
        if tiles:  # the last have the most to do, so they start first
            yield Run(run, self.device.upload(np.array(tiles[::-1], np.int32)), rows)


def _choose_tile(heads: _HeadSizes, dtype: torch.dtype) -> Tile:
    """Lines x keys. Wide heads leave room for fewer of both."""
    keys = KEY_TILE_BYTES // (heads.padded_dim * dtype.itemsize)
    return Tile(64, 64, warps=4, stages=3) if keys >= 64 else Tile(16, max(keys, 16), warps=8, stages=2)


class TritonGroupedAttention(GroupedAttention[Tensor]):
    def __init__(self, tiler: Tiler, config: GroupedConfig, norms: Tensor | None, eps: float) -> None:
        self.tiler = tiler
        self.device = device = tiler.device
        dim = config.dim
        self.heads = _HeadSizes(config.heads, config.kv_heads, config.group, dim, padded(dim), dim**-0.5, eps)
        self.norms = None if norms is None else norms.to(device.place, torch.float32, copy=True)
        self.prefill_tile = tile = _choose_tile(self.heads, device.dtype)
        self.decode_tile = replace(tile, rows=min(padded(config.group), tile.rows))

    def __call__(
        self, projected: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]
    ) -> Tensor:
        device, heads, count, tile = self.device, self.heads, len(projected), self.device.tiles.store
        queries, out = (device.empty(count, heads.heads * heads.dim) for _ in range(2))
        device.launch(
            prepare_heads, (ceil_div(count, tile.rows), heads.heads + heads.kv_heads), tile,
            projected, self.norms, cos_sin, queries, cache, *paging(rows), count,
            projected.stride(0), heads, cache.shape[3], tile,
        )  # fmt: skip
        for run in self.tiler.runs(rows, max(self.prefill_tile.rows // heads.group, 1)):
            self._attend(queries, cache, run, out)
        return out

    def _attend(self, queries: Tensor, cache: Tensor, run: Run, out: Tensor) -> None:
        device, heads, first_row, rows = self.device, self.heads, run.rows.start, run.batch
        tile, count = self.decode_tile, len(run.rows)
        if run.tiles is not None:
            tile, count = self.prefill_tile, len(run.tiles)
        head_programs = heads.kv_heads * ceil_div(heads.group, tile.rows)
        wanted = PROGRAMS_PER_PROCESSOR * device.family.processors // (count * head_programs)
        splits = (
            max(min(wanted, ceil_div(rows.longest, tile.columns), MOST_PARTS.value), 1) if run.splits else 1
        )
        lines = len(run.rows) * splits * heads.heads if splits > 1 else 1
        parts = device.empty(lines, heads.dim, dtype=torch.float32), device.empty(lines, dtype=torch.float32)
        device.launch(
            grouped_attention, (count, head_programs, splits), tile,
            queries, cache, run.tiles, out, *parts, *paging(rows), first_row, heads, cache.shape[3], tile,
        )  # fmt: skip
        if splits > 1:
            merge_tile = replace(MERGE_TILE, columns=heads.padded_dim)
            log_sums = device.empty(len(out), heads.heads, dtype=torch.float32)
            device.launch(
                merge_attention, (len(run.rows) * heads.heads, 1), merge_tile,
                *parts, out, log_sums, first_row, splits, heads.heads, heads.dim, merge_tile,
            )  # fmt: skip
