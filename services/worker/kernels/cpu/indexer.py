"""The indexer: its paged key cache, scoring, and top-k.

A block holds its keys in pages of 16, one key to a lane: [dim, 16] values and, in FP8, 16 scales.
Two pages decode into one panel, so scoring is the matmul's tile with the heads as its rows.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.config.formats import INDEX_SCALE_FLOOR, Formats, round_up
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.kernels.cpu import arithmetic, simd, tiles
from fourstroke.worker.kernels.cpu.arithmetic import INFINITY, NAN, SIGN
from fourstroke.worker.kernels.cpu.machine import Array, Machine, as_vector
from fourstroke.worker.kernels.cpu.records import as_record, read_record
from fourstroke.worker.kernels.cpu.selection import find_cut
from fourstroke.worker.kernels.cpu.simd import (
    LANES,
    Floats,
    Pointer,
    as_floats,
    as_words,
    load,
    splat,
    start,
    store,
)
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import FEW_ROWS, share
from fourstroke.worker.kernels.cpu.tiles import PAIRED, PANEL, PLAIN, TILE_ROWS
from fourstroke.worker.kernels.interface import ForwardBatch, Indexer

TASK_ROWS = 16  # rows of one request that share a decoded panel
TASK_PAGES = 32


class Index(NamedTuple):
    heads: int
    dim: int
    rope_dim: int
    interleaved: int
    top_k: int
    fp8: int
    block_size: int
    block_pages: int
    page_bytes: int

    @classmethod
    def of(cls, config: IndexerConfig, formats: Formats) -> "Index":
        return cls(
            config.heads, config.dim, config.rope_dim, int(config.interleaved), config.top_k,
            int(formats.fp8_index), formats.block_size, -(-formats.block_size // LANES),
            LANES * formats.index_bytes(config),
        )  # fmt: skip


class CpuIndexer(Indexer[Array]):
    def __init__(
        self, machine: Machine, index: Index, norm_weight: Tensor, norm_bias: Tensor, eps: float, budget: int
    ) -> None:
        self.machine, self.index, self.budget = machine, index, budget
        self.record, self.scoring_all = as_record(index), as_record(index._replace(top_k=0))
        self.norm_weight, self.norm_bias, self.eps = as_vector(norm_weight), as_vector(norm_bias), eps

    def store(self, keys: Array, cos_sin: Array, cache: Array, rows: ForwardBatch[Array]) -> None:
        _store_keys(
            keys, self.norm_weight, self.norm_bias, self.eps, cos_sin, rows.positions, rows.slots,
            rows.block_tables, self.record, cache,
        )  # fmt: skip

    def select(
        self, queries: Array, weights: Array, cos_sin: Array, cache: Array, rows: ForwardBatch[Array]
    ) -> Array:
        return self._pick(queries, weights, cos_sin, cache, rows, self.record, None)

    def local_topk(
        self, queries: Array, weights: Array, cos_sin: Array, cache: Array, rows: ForwardBatch[Array]
    ) -> tuple[Array, Tensor]:
        words = np.empty((len(queries), self.index.top_k), np.uint32)
        topk_indices = self._pick(queries, weights, cos_sin, cache, rows, self.scoring_all, words)
        bits = np.where(words >> 31, words & 0x7FFFFFFF, ~words)  # undoes `_put_scores`
        return topk_indices, torch.from_numpy(bits.view(np.float32))

    def _pick(
        self, queries: Array, weights: Array, cos_sin: Array, cache: Array,
        rows: ForwardBatch[Array], record: Array, topk_scores: Array | None,
    ) -> Array:  # fmt: skip
        """Histories within the `top_k` of `record` are not scored."""
        machine, index = self.machine, self.index
        topk_indices = np.empty((len(queries), index.top_k), np.int32)
        history = round_up(rows.longest, index.block_size)
        head_words = -(-index.dim // 2) if machine.paired else index.dim
        # A row's scratch is [scores | query heads | head weights].
        row_words = history + index.heads * (head_words + 1)
        at_once = min(max(self.budget // (4 * row_words), 1), len(queries))
        scratch = machine.scratch(at_once * row_words + machine.threads * history)
        work = scratch[: at_once * row_words].reshape(at_once, -1)
        for first in range(0, len(queries), at_once):
            chunk = slice(first, first + at_once)
            _select(
                queries[chunk], weights[chunk], cos_sin[chunk], rows.positions[chunk], rows.slots[chunk],
                rows.block_tables, cache, record, machine.paired, work, scratch[at_once * row_words :],
                history, topk_indices[chunk], machine.threads,
            )  # fmt: skip
            if topk_scores is not None:
                topk_scores[chunk] = np.take_along_axis(
                    work[: len(topk_indices[chunk])], topk_indices[chunk], axis=1
                )
        return topk_indices


@routine
def _page_of(position: int, index: Index) -> int:
    return position // index.block_size * index.block_pages + position % index.block_size // LANES


@routine
def _page_at(cache: Array, block_table: Array, page: int, index: Index) -> Pointer:
    return start(cache[block_table[page // index.block_pages]]) + page % index.block_pages * index.page_bytes


@kernel
def _store_keys(
    keys: Array, weight: Array, bias: Array, eps: float, cos_sin: Array, positions: Array, slots: Array,
    block_tables: Array, record: Array, cache: Array,
) -> None:  # fmt: skip
    index = read_record(Index, record, 0)
    share(
        _store_key, len(keys), len(keys) >= FEW_ROWS,
        keys, weight, bias, eps, cos_sin, positions, slots, block_tables, index, cache,
    )  # fmt: skip


@routine
def _store_key(
    row: int, keys: Array, weight: Array, bias: Array, eps: float, cos_sin: Array, positions: Array,
    slots: Array, block_tables: Array, index: Index, cache: Array,
) -> None:  # fmt: skip
    if positions[row] < 0:
        return
    page = _page_at(cache, block_tables[slots[row]], _page_of(positions[row], index), index)
    source, dim, lane = keys[row], index.dim, positions[row] % index.block_size % LANES
    key = simd.stack(np.float32, dim + LANES)
    mean = 0.0
    for at in range(dim):
        mean += source[at]
    for at in range(dim):
        key[at] = source[at] - mean / dim
    arithmetic.rms_normalise(key, start(weight), dim, eps, key)
    for at in range(dim):
        key[at] += bias[at]
    arithmetic.rotate(key, start(cos_sin[row]), index.rope_dim // 2, index.interleaved != 0, key)
    if not index.fp8:
        for at in range(dim):
            as_floats(page)[at * LANES + lane] = key[at]
        return
    scale = as_floats(page + dim * LANES)[lane] = arithmetic.fp8_scale(key, dim, INDEX_SCALE_FLOOR)
    for at in range(0, dim, LANES):
        store(as_words(key) + at, arithmetic.fp8_codes(load(key + at, dim - at) / scale), LANES)
    for at in range(dim):
        page[at * LANES + lane] = as_words(key)[at]


@kernel
def _select(
    queries: Array, weights: Array, cos_sin: Array, positions: Array, slots: Array, block_tables: Array,
    cache: Array, record: Array, paired: bool, work: Array, spare: Array, history: int, topk_indices: Array,
    threads: int,
) -> None:  # fmt: skip
    rows, index = len(queries), read_record(Index, record, 0)
    share(_lay_queries, rows, rows > 1, queries, weights, cos_sin, positions, index, paired, work, history)
    teams = simd.table(rows, 2)
    teams = teams[: _list_teams(positions, slots, index.top_k, teams)]
    tickets = simd.counters(2)
    share(
        _score,
        threads,
        True,
        teams,
        positions,
        slots,
        block_tables,
        cache,
        index,
        paired,
        work,
        history,
        tickets,
    )
    share(_pick, threads, rows > 1, positions, work, spare, history, topk_indices, tickets + 1)


@routine
def _lay_queries(
    row: int, queries: Array, weights: Array, cos_sin: Array, positions: Array, index: Index, paired: bool,
    work: Array, history: int,
) -> None:  # fmt: skip
    if positions[row] < index.top_k:
        return
    dim, target = index.dim, start(work[row]) + history
    words = (dim + 1) // 2 if paired else dim
    query = simd.stack(np.float32, dim + LANES)
    for head in range(index.heads):
        arithmetic.copy(start(queries[row]) + head * dim, dim, query, dim)
        arithmetic.rotate(query, start(cos_sin[row]), index.rope_dim // 2, index.interleaved != 0, query)
        scale = np.float32(1)
        if index.fp8:
            scale = arithmetic.fp8_scale(query, dim, INDEX_SCALE_FLOOR)
            for at in range(0, dim, LANES):
                store(
                    query + at,
                    arithmetic.fp8_values(arithmetic.fp8_codes(load(query + at, dim - at) / scale)),
                    LANES,
                )
        arithmetic.put_operand(query, dim, target + head * words, words, paired)
        as_floats(target)[index.heads * words + head] = (
            weights[row, head] * (index.heads * dim) ** -0.5 * scale
        )


@routine
def _list_teams(positions: Array, slots: Array, top_k: int, teams: Array) -> int:
    """Runs of neighbouring rows of one request that need scores, as (first row, end row)."""
    count = 0
    for row in range(len(positions)):
        if positions[row] < top_k:
            continue
        last = count - 1
        if not (
            count and teams[last, 1] == row < teams[last, 0] + TASK_ROWS and slots[row] == slots[row - 1]
        ):
            teams[count, 0] = row
            count += 1
        teams[count - 1, 1] = row + 1
    return count


@routine
def _score(
    _thread: int, teams: Array, positions: Array, slots: Array, block_tables: Array, cache: Array,
    index: Index, paired: bool, work: Array, history: int, tickets: Pointer,
) -> None:  # fmt: skip
    words = (index.dim + 1) // 2 if paired else index.dim
    panel, scales = simd.stack(np.uint32, words * PANEL), simd.stack(np.float32, PANEL)
    sums = simd.stack(np.float32, (index.heads + 1) * PANEL)
    tasks_per_team = _page_of(history - 1, index) // TASK_PAGES + 1
    while True:
        task = simd.claim(tickets)
        if task >= len(teams) * tasks_per_team:
            return
        team, stretch = divmod(task, tasks_per_team)
        first_row, end_row = teams[team, 0], teams[team, 1]
        block_table, last_page = block_tables[slots[first_row]], _page_of(positions[end_row - 1], index)
        for first_page in range(stretch * TASK_PAGES, min((stretch + 1) * TASK_PAGES, last_page + 1), 2):
            pages = (first_page, min(first_page + 1, last_page))
            for half in range(2):
                page = _page_at(cache, block_table, pages[half], index)
                upcoming = _page_at(cache, block_table, min(pages[half] + 2, last_page), index)
                _decode_page(page, upcoming, index, paired, panel + half * LANES, scales + half * LANES)
            for row in range(first_row, end_row):
                heads = start(work[row]) + history
                _multiply_heads(heads, index.heads, words, paired, panel, sums)
                for half in range(2):
                    score = _weigh(sums + half * LANES, as_floats(heads) + index.heads * words, index.heads)
                    _put_scores(
                        score * load(scales + half * LANES, LANES), pages[half], index, start(work[row])
                    )


@routine
def _decode_page(
    page: Pointer, upcoming: Pointer, index: Index, paired: bool, panel: Pointer, scales: Pointer
) -> None:
    dim = index.dim
    store(scales, load(as_floats(page + dim * LANES), LANES) if index.fp8 else splat(1.0), LANES)
    if not index.fp8:
        for at in range(dim):
            store(panel + at * PANEL, load(as_words(page) + at * LANES, LANES), LANES)
        return
    for at in range(0, dim, 2):
        simd.prefetch(upcoming + at * LANES)
        even = as_words(arithmetic.fp8_values(load(page + at * LANES, LANES)))
        odd = (
            as_words(arithmetic.fp8_values(load(page + (at + 1) * LANES, LANES)))
            if at + 1 < dim
            else splat(0)
        )
        if paired:  # BF16 holds E4M3 exactly
            store(panel + at // 2 * PANEL, even >> 16 | odd, LANES)
        else:
            store(panel + at * PANEL, even, LANES)
            store(panel + (at + 1) * PANEL, odd, LANES if at + 1 < dim else 0)


@routine
def _multiply_heads(
    heads: Pointer, count: int, words: int, paired: bool, panel: Pointer, sums: Pointer
) -> None:
    head = 0
    for tiles_left in range(-(-count // TILE_ROWS), 0, -1):
        height = (count - head) // tiles_left
        tiles.multiply_tile(
            PAIRED if paired else PLAIN, height, heads + head * words, words, panel, words,
            sums + head * PANEL, panel, 0,
        )  # fmt: skip
        head += height


@routine
def _weigh(sums: Pointer, weights: Pointer, heads: int) -> Floats:
    score = splat(0.0)
    for head in range(heads):
        score = simd.fma(
            arithmetic.maximum(load(sums + head * PANEL, LANES), splat(0.0)), splat(weights[head]), score
        )
    return score


@routine
def _put_scores(scores: Floats, page: int, index: Index, target: Pointer) -> None:
    """Store scores as words that sort the same way. Adding zero makes -0 tie with 0."""
    bits = as_words(scores + 0.0)
    bits = simd.if_less(splat(INFINITY), bits & SIGN - 1, splat(NAN), bits)  # NaN of either sign is picked
    offset = page % index.block_pages * LANES
    position = page // index.block_pages * index.block_size + offset
    store(target + position, bits ^ (splat(0) - (bits >> 31) | SIGN), index.block_size - offset)


@routine
def _pick(
    thread: int,
    positions: Array,
    work: Array,
    spare: Array,
    history: int,
    topk_indices: Array,
    tickets: Pointer,
) -> None:
    top_k = topk_indices.shape[1]
    while True:
        row = simd.claim(tickets)
        if row >= len(positions):
            return
        seen, scores, target = positions[row] + 1, start(work[row]), start(topk_indices[row])
        if seen <= top_k:
            for rank in range(top_k):
                target[rank] = rank if rank < seen else -1
            continue
        cut, ties = find_cut(scores, seen, top_k, False, start(spare) + thread * history)
        rank, position = top_k - 1, seen - 1  # backwards, because ties go to the later positions
        while rank >= 0:
            target[rank] = position
            rank -= scores[position] > cut
            if scores[position] == cut and ties:
                rank -= 1
                ties -= 1
            position -= 1
