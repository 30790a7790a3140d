"""The indexer: cache keys, score histories straight from the pages, and keep the best positions."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.formats import Formats, round_up
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import ForwardBatch, Indexer, Span
from fourstroke.worker.kernels.triton.activations import Parts, load_sums
from fourstroke.worker.kernels.triton.cache_writer import TritonCacheWriter
from fourstroke.worker.kernels.triton.index_keys import (
    SCALE_FLOOR,
    IndexKeys,
    IndexPage,
    KeyLayout,
    scale_pointers,
)
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, kernel
from fourstroke.worker.kernels.triton.numerics import (
    load_rotated,
    load_rows,
    locate,
    paging,
    product,
    quantise,
    store_rows,
    widen,
)
from fourstroke.worker.kernels.triton.row_groups import lone_and_grouped
from fourstroke.worker.kernels.triton.topk import SCORE_ALIGNMENT, top_positions

QUERY_TILE = Tile(warps=8)
LEAST_GROUPED_ROWS = 8  # fewer do not repay a second launch


@kernel
def prepare_index_queries(
    queries: tl.tensor,
    weights: tl.tensor,
    cos_sin: tl.tensor,
    out_queries: tl.tensor,
    out_weights: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GAIN: tl.constexpr,
    C: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """Rotate, quantise and pad with zeros. A head's scale goes into its weight."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PAGE.padded_heads)
    real = heads < C.heads
    starts = queries + row * QUERY_STRIDE + heads * C.dim
    cos_sin += row * C.rope_dim
    values = load_rotated(starts, real, cos_sin, C.rope_dim, C.interleaved, C.dim, PAGE.padded_dim)
    weight = load_sums(weights + row * WEIGHTS.row_stride + heads, real, WEIGHTS) * GAIN
    if out_queries.dtype.element_ty != tl.float32:
        values, scales = quantise(values, SCALE_FLOOR, out_queries.dtype.element_ty)
        weight *= scales
    lines = row * PAGE.padded_heads + heads
    store_rows(out_queries + lines * PAGE.padded_dim, heads >= 0, values, PAGE.padded_dim)
    tl.store(out_weights + lines, weight)


@kernel
def score_history(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    first_row: int,
    stride: int,
    TOGETHER: tl.constexpr,
    C: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One part of one row's history. The first of up to TOGETHER rows of a request scores for them all."""
    follow()
    index = tl.program_id(0)
    row = (first_row + index).to(tl.int64)
    position, slot = tl.load(positions + row), tl.load(slots + row)
    mates = tl.arange(0, TOGETHER)
    joined = (index + mates < tl.num_programs(0)) & (mates < TOGETHER - position % TOGETHER)
    joined &= tl.load(slots + row + mates, mask=joined, other=-1) == slot
    joined &= tl.load(positions + row + mates, mask=joined, other=-1) == position + mates
    follows = (index > 0) & (position % TOGETHER != 0)
    follows &= tl.load(slots + row - 1, mask=follows, other=-1) == slot
    follows &= tl.load(positions + row - 1, mask=follows, other=-1) == position - 1
    count = tl.sum(joined.to(tl.int32))
    length = position + count
    share = tl.maximum(tl.cdiv(length, tl.num_programs(1) * TILE.rows) * TILE.rows, TILE.span)
    first = tl.program_id(1) * share
    if follows | (position < 0) | (length <= C.top_k) | (first >= length):
        return

    # With the rows innermost, all heads of a row land in one thread, which then sums them alone.
    lines = tl.arange(0, TOGETHER * PAGE.padded_heads)
    real = lines % TOGETHER < count
    lines = (row + lines % TOGETHER) * PAGE.padded_heads + lines // TOGETHER
    query = load_rows(queries + lines * PAGE.padded_dim, real, PAGE.padded_dim, PAGE.padded_dim)
    if query.dtype == tl.uint8:
        query = widen(query, tl.float16)
    weight = tl.load(weights + lines, mask=real, other=0.0)
    table = tables + slot.to(tl.int64) * table_width
    scores += (index + mates).to(tl.int64)[None, :] * stride

    for start in tl.range(first, tl.minimum(first + share, length), TILE.rows, num_stages=TILE.stages):
        history = start + tl.arange(0, TILE.rows)
        seen = history < length
        pages, places = locate(table, history, seen, PAGE.tokens)
        keys = load_rows(cache + pages * PAGE.size + places * C.dim, seen, C.dim, PAGE.padded_dim)
        by_head = tl.maximum(product(widen(keys, query.dtype), tl.trans(query), None), 0.0) * weight[None, :]
        total = tl.sum(tl.reshape(by_head, (TILE.rows, PAGE.padded_heads, TOGETHER)), 1)
        if keys.dtype != tl.float32:
            total *= tl.load(scale_pointers(cache, pages, places, PAGE), mask=seen, other=0.0)[:, None]
        tl.store(scores + history[:, None], total, mask=seen[:, None] & joined[None, :])


class Chunk(NamedTuple):
    """Rows that are scored at once."""

    rows: range
    longest: int
    prefill: bool | None  # None: only the device knows, so both tiles are launched


def cut_chunks(rows: ForwardBatch[Tensor], budget: int) -> Iterator[Chunk]:
    """Cover all rows with chunks whose scores fit the budget. Padding goes with the rows before it."""
    groups: list[tuple[bool | None, list[Span]]] = [
        (prefill, list(spans)) for prefill, spans in groupby(rows.spans, lambda span: span.rows > 1)
    ]
    ends = [*(spans[0].first_row for _, spans in groups[1:]), len(rows.positions)]
    first, unknown = 0, None if len(rows.positions) >= LEAST_GROUPED_ROWS else False
    for (prefill, spans), end in zip(groups or [(unknown, [])], ends, strict=True):
        longest = max((span.first_position + span.rows for span in spans), default=rows.longest)
        longest = round_up(longest, SCORE_ALIGNMENT)
        step = max(budget // (4 * longest), 1)
        for start in range(first, end, step):
            yield Chunk(range(start, min(start + step, end)), longest, prefill)
        first = end


class TritonIndexer(Indexer[Tensor]):
    def __init__(
        self, device: Device, config: IndexerConfig, formats: Formats, norm: Tensor, budget: int
    ) -> None:
        self.device = device
        self.config = config
        self.page = IndexPage.of(config, formats)
        self.values = device.codes if formats.fp8_index else torch.float32
        self.keys = IndexKeys(norm.to(device.place, torch.float32, copy=True), KeyLayout(config, self.page))
        self.writer = TritonCacheWriter(device, formats.block_size, index_keys=self.keys)
        self.budget = budget

    def store(self, keys: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]) -> None:
        self.writer(None, keys, cos_sin, None, cache, rows)

    def select(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]
    ) -> Tensor:
        prepared = self._prepare(queries, weights, cos_sin)
        topk_indices = self.device.empty(len(queries), self.config.top_k, dtype=torch.int32)
        for chunk in cut_chunks(rows, self.budget):
            scores = self._score(*prepared, cache, rows, chunk, self.config)
            top_positions(self.device, scores, rows.positions, topk_indices, chunk.rows.start)
            del scores  # the budget holds one chunk's
        return topk_indices

    def local_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        prepared = self._prepare(queries, weights, cos_sin)
        topk_indices = self.device.empty(len(queries), self.config.top_k, dtype=torch.int32)
        topk_scores = self.device.empty(*topk_indices.shape, dtype=torch.float32)
        for chunk in cut_chunks(rows, self.budget):
            scores = self._score(*prepared, cache, rows, chunk, replace(self.config, top_k=0))
            top_positions(self.device, scores, rows.positions, topk_indices, chunk.rows.start)
            run = slice(chunk.rows.start, chunk.rows.stop)
            topk_scores[run] = scores.gather(1, topk_indices[run].clamp(min=0).long())
            del scores
        return topk_indices, topk_scores

    def _prepare(self, queries: Tensor, weights: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        device, config, page, count = self.device, self.config, self.page, len(queries)
        prepared = (
            device.empty(count, page.padded_heads, page.padded_dim, dtype=self.values),
            device.empty(count, page.padded_heads, dtype=torch.float32),
        )
        constants = queries.stride(0), Parts.of(weights), (config.heads * config.dim) ** -0.5, config, page
        device.launch(
            prepare_index_queries, (count,), QUERY_TILE, queries, weights, cos_sin, *prepared, *constants
        )
        return prepared

    def _score(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
        chunk: Chunk,
        config: IndexerConfig,
    ) -> Tensor:
        """[rows, longest]. A row is left unwritten if its history is within `config.top_k`."""
        device, count = self.device, len(chunk.rows)
        scores = device.empty(count, chunk.longest, dtype=torch.float32)
        tiles = device.tiles.decode_scores, device.tiles.prefill_scores
        launches = (
            zip(tiles, lone_and_grouped(rows), strict=True)
            if chunk.prefill is None
            else [(tiles[chunk.prefill], rows)]
        )
        for tile, own in launches:
            together = max(tile.columns // self.page.padded_heads, 1)
            programs = ceil_div(tile.waves * device.family.processors, ceil_div(count, together))
            parts = min(programs, ceil_div(chunk.longest, max(tile.span, tile.rows)))
            device.launch(
                score_history, (count, parts), tile,
                queries, weights, device.as_codes(cache), scores, *paging(own),
                chunk.rows.start, chunk.longest, together, config, self.page, tile,
            )  # fmt: skip
        return scores
