"""Grouped-query attention, in one form for prefill and decode.

A tile is some consecutive rows of one request; its lines are their queries for one key head. History is cut
into splits at fixed positions, and each split yields a part for each line. Parts are folded in ascending
order, and a key that a line does not see adds an exact zero. So a line's bits are the same in any tile, and
whether one thread takes its whole history or several share it.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fourstroke.worker.config.formats import round_up
from fourstroke.worker.kernels.cpu import arithmetic, simd
from fourstroke.worker.kernels.cpu.cache_tiles import PAGED_ROWS, RUN_FIELDS, paged_tile
from fourstroke.worker.kernels.cpu.grouped_cache import (
    LOW_HALF,
    QUERY_NORM,
    Heads,
    keys_at,
    prepare_head,
    store_head,
)
from fourstroke.worker.kernels.cpu.machine import FLOAT, Array, Machine, as_vector
from fourstroke.worker.kernels.cpu.records import as_record, read_record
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
from fourstroke.worker.kernels.cpu.tiles import PAIRED, PANEL
from fourstroke.worker.kernels.interface import ForwardBatch, GroupedAttention

SPLIT_TOKENS = 256
TILE_LINES = 48  # each key and value that is fetched serves this many queries
TASKS_PER_THREAD = 3
MOST_SHARED_WORDS = 16 << 20
LN_2 = math.log(2)
LEAST_POWER = -100.0  # below it a share is zero, which keeps subnormal numbers out of the products
NO_SCORE = -1e30  # a running maximum starts finite, because inf - inf is NaN
MASS, MIX = LANES, 2 * LANES  # a part is [top score in each lane | sums of shares by lane | mixed values]


class Sizes(NamedTuple):
    tile_rows: int
    split_blocks: int
    score_words: int  # of a line
    part_words: int
    thread_words: int  # queries, scores, parts and totals of a tile

    @classmethod
    def of(cls, heads: Heads) -> "Sizes":
        tile_rows, split_blocks = max(TILE_LINES // heads.group, 1), SPLIT_TOKENS // heads.block_size
        scores = round_up(split_blocks * heads.pitch, PANEL) + LANES
        part = MIX + round_up(heads.dim, LANES)
        return cls(tile_rows, split_blocks, scores, part, tile_rows * heads.group * (scores + 3 * part))


class Plan(NamedTuple):
    cuts: int  # of each history, among threads
    splits: int  # of the longest history
    scratch_words: int


class CpuGroupedAttention(GroupedAttention[Array]):
    def __init__(self, machine: Machine, heads: Heads, norms: Tensor | None, eps: float) -> None:
        self.machine, self.eps, self.width = machine, eps, heads.kv_heads * heads.group * heads.dim
        self.heads, self.sizes = as_record(heads), as_record(Sizes.of(heads))
        self.norms = np.zeros(0, np.float32) if norms is None else as_vector(norms.flatten())

    def __call__(self, projected: Array, cos_sin: Array, cache: Array, rows: ForwardBatch[Array]) -> Array:
        out = np.empty((len(projected), self.width), FLOAT)
        self.machine.run_uneven(
            attend, np.ascontiguousarray(projected), self.norms, self.eps, cos_sin, rows.positions,
            rows.slots, rows.block_tables, rows.longest, self.heads, cache, self.sizes, out,
        )  # fmt: skip
        return out


@kernel
def attend(
    projected: Array, norms: Array, eps: float, cos_sin: Array, positions: Array, slots: Array,
    block_tables: Array, longest: int, heads_record: Array, cache: Array, sizes_record: Array, out: Array,
    scratch: Array, threads: int,
) -> int:  # fmt: skip
    """With several cuts of each history, threads leave parts [rows, heads, splits] to be folded here."""
    heads, sizes = read_record(Heads, heads_record, 0), read_record(Sizes, sizes_record, 0)
    cuts, splits, words = plan(positions, slots, longest, heads_record, sizes_record, threads)
    if words > len(scratch):
        return int(words)
    for row in range(len(positions)):
        if positions[row] < 0:
            arithmetic.fill(start(out) + row * out.shape[1], out.shape[1], 0.0)
    share(
        store_head, heads.kv_heads, len(positions) >= FEW_ROWS,
        projected, norms, eps, cos_sin, positions, slots, block_tables, heads, cache,
    )  # fmt: skip
    bounds, tickets = simd.table(len(positions), 2), simd.counters(1)
    tasks = _list_tiles(positions, slots, sizes.tile_rows, bounds) * heads.kv_heads * cuts
    shared = as_floats(start(scratch)) + threads * sizes.thread_words
    share(
        _take_tasks, threads, tasks > 1,
        projected, norms, eps, cos_sin, positions, slots, block_tables, heads, cache, sizes, cuts, splits,
        scratch, shared, out, bounds, tasks, tickets,
    )  # fmt: skip
    if cuts > 1:
        per_row, total = heads.kv_heads * heads.group, as_floats(start(scratch))
        for line in range(len(positions) * per_row):
            position = positions[line // per_row]
            if position >= 0:
                _clear(total, sizes.part_words)
                for split in range(position // (sizes.split_blocks * heads.block_size) + 1):
                    _fold(total, shared + (line * splits + split) * sizes.part_words, sizes.part_words)
                _finish(total, heads.dim, start(out) + line * heads.dim)
    return 0


@routine
def plan(
    positions: Array, slots: Array, longest: int, heads_record: Array, sizes_record: Array, threads: int
) -> Plan:
    heads, sizes = read_record(Heads, heads_record, 0), read_record(Sizes, sizes_record, 0)
    tiles = _list_tiles(positions, slots, sizes.tile_rows, simd.table(len(positions), 2))
    splits = -(-longest // (sizes.split_blocks * heads.block_size))
    cuts = min(-(-TASKS_PER_THREAD * threads // (max(tiles, 1) * heads.kv_heads)), splits)
    shared_words = len(positions) * heads.kv_heads * heads.group * splits * sizes.part_words
    if cuts <= 1 or shared_words > MOST_SHARED_WORDS:
        cuts, shared_words = 1, 0
    return Plan(cuts, splits, threads * sizes.thread_words + shared_words)


@routine
def _list_tiles(positions: Array, slots: Array, tile_rows: int, bounds: Array) -> int:
    """Each tile's first row and end. The last rows come first: they have the most to do."""
    count = 0
    for row in range(len(positions) - 1, -1, -1):
        if positions[row] < 0:
            continue
        joins = count > 0 and bounds[count - 1, 0] == row + 1 and bounds[count - 1, 1] - row <= tile_rows
        if not (joins and slots[row] == slots[row + 1] and positions[row] + 1 == positions[row + 1]):
            bounds[count, 1] = row + 1
            count += 1
        bounds[count - 1, 0] = row
    return count


@routine
def _take_tasks(
    thread: int, projected: Array, norms: Array, eps: float, cos_sin: Array, positions: Array, slots: Array,
    block_tables: Array, heads: Heads, cache: Array, sizes: Sizes, cuts: int, splits: int, scratch: Array,
    shared: Pointer, out: Array, bounds: Array, tasks: int, tickets: Pointer,
) -> None:  # fmt: skip
    """A task is one cut of the history of one tile, for one key head."""
    group, dim, words, room = heads.group, heads.dim, sizes.part_words, sizes.tile_rows * heads.group
    queries = as_floats(start(scratch)) + thread * sizes.thread_words
    parts, totals, scores = queries + room * words, queries + 2 * room * words, queries + 3 * room * words
    places = simd.stack(np.int64, room)  # of each line, among the [rows, heads] of the step
    while True:
        task = simd.claim(tickets)
        if task >= tasks:
            return
        tile, kv_head, cut = task // cuts // heads.kv_heads, task // cuts % heads.kv_heads, task % cuts
        first_row, rows = bounds[tile, 0], bounds[tile, 1] - bounds[tile, 0]
        table = start(block_tables) + slots[first_row] * block_tables.shape[1]
        blocks = (positions[first_row] + rows - 1) // heads.block_size + 1
        needed = -(-blocks // sizes.split_blocks)
        first_split, end_split = needed * cut // cuts, needed * (cut + 1) // cuts
        for line in range(rows * group):
            row, head = first_row + line // group, kv_head * group + line % group
            places[line] = row * heads.kv_heads * group + head
            source, query = start(projected) + row * projected.shape[1] + head * dim, queries + line * words
            prepare_head(source, norms, QUERY_NORM, eps, start(cos_sin) + row * dim, dim, query)
            if heads.kind == PAIRED:
                arithmetic.put_operand(query, dim, as_words(query), dim // 2, True)
            _clear(totals + line * words, words)
        for split in range(first_split, end_split):
            block = split * sizes.split_blocks
            _attend_split(
                queries, rows, positions[first_row] - block * heads.block_size, table + block, kv_head,
                split == first_split, heads, cache, sizes, scores, parts,
            )  # fmt: skip
            for line in range(rows * group):
                part = parts + line * words
                if cuts > 1:
                    arithmetic.copy(part, words, shared + (places[line] * splits + split) * words, words)
                else:
                    _fold(totals + line * words, part, words)
        if cuts == 1:
            for line in range(rows * group):
                _finish(totals + line * words, dim, start(out) + places[line] * dim)


@routine
def _attend_split(
    queries: Pointer, rows: int, position: int, table: Pointer, kv_head: int, cold: bool, heads: Heads,
    cache: Array, sizes: Sizes, scores: Pointer, parts: Pointer,
) -> None:  # fmt: skip
    """`position`, that of the first row, and `table` count from the start of the split.

    While keys are multiplied the values are prefetched, and while values are, the next split's keys.
    """
    size, pitch, dim, half = heads.block_size, heads.pitch, heads.dim, cache.shape[3]
    lines, words, score_words = rows * heads.group, sizes.part_words, sizes.score_words
    tokens = min(position + rows, sizes.split_blocks * size)
    blocks, all_blocks = -(-tokens // size), -(-(position + rows) // size)
    runs, last_line = simd.stack(np.int64, RUN_FIELDS * (blocks + 1)), simd.stack(np.uint32, dim + LANES)

    for block in range(blocks if cold else 0):
        for at in range(0, half, LANES):
            simd.prefetch(keys_at(cache, table[block], kv_head) + at)
    for block in range(blocks):
        keys = keys_at(cache, table[block], kv_head)
        _set_run(runs, keys, dim // heads.per_word, keys + half)
        out, columns = scores + block * pitch, min(size, tokens - block * size)
        _multiply(heads.kind, queries, lines, words, runs, 1, columns, pitch, out, score_words)

    width = _column_after(tokens, heads)
    for row in range(rows):
        seen = _column_after(max(min(position + row + 1, tokens), 0), heads)
        for line in range(row * heads.group, (row + 1) * heads.group):
            _softmax(scores + line * score_words, seen, width, heads, parts + line * words)

    for block in range(blocks):
        values = keys_at(cache, table[block], kv_head) + half
        ahead = keys_at(cache, table[min(block + sizes.split_blocks, all_blocks - 1)], kv_head)
        steps, lone = divmod(pitch if block < blocks - 1 else tokens - block * size, heads.per_word)
        _set_run(runs + RUN_FIELDS * block, values, steps, ahead)
        _set_run(runs + RUN_FIELDS * (block + 1), last_line, lone, last_line)
        # The other half of a lone token's words is unwritten, and NaN would survive a share of zero.
        for at in range(0, lone * dim, LANES):
            store(last_line + at, load(values + steps * dim + at, dim - at) & LOW_HALF, LANES)
    _multiply(heads.kind, scores, lines, score_words, runs, blocks + 1, dim, dim, parts + MIX, words)


@routine
def _set_run(run: Pointer, first_line: Pointer, steps: int, ahead: Pointer) -> None:
    run[0], run[1], run[2] = simd.address_of(first_line), steps, simd.address_of(ahead)


@routine
def _column_after(tokens: int, heads: Heads) -> int:
    """Scores lie as tokens do in the cache, `pitch` to a block."""
    return tokens // heads.block_size * heads.pitch + tokens % heads.block_size


@routine
def _multiply(
    kind: int, left: Pointer, lines: int, stride: int, runs: Pointer, count: int, columns: int, pitch: int,
    out: Pointer, out_stride: int,
) -> None:  # fmt: skip
    """Writes whole vectors, so up to 15 values of junk follow each line's `columns`."""
    for column in range(0, columns, LANES):
        for line in range(0, lines, PAGED_ROWS):
            paged_tile(
                kind, min(PAGED_ROWS, lines - line), as_words(left) + line * stride, stride, runs, count,
                column, pitch, out + line * out_stride + column, out_stride,
            )  # fmt: skip


@routine
def _softmax(scores: Pointer, seen: int, width: int, heads: Heads, part: Pointer) -> None:
    """Turn a line's first `seen` scores into unnormalised shares in place, with zeros up to `width`."""
    end, scale = -(-width // PANEL) * PANEL, np.float32(1 / (LN_2 * np.sqrt(heads.dim)))
    for at in range(seen, end, LANES):
        store(scores + at, splat(-np.inf), LANES)
    if heads.pitch != heads.block_size:
        for at in range(heads.block_size, seen, heads.pitch):
            scores[at] = -np.inf
    tops = splat(NO_SCORE)
    for at in range(0, end, PANEL):
        both = arithmetic.maximum(load(scores + at, LANES), load(scores + at + LANES, LANES))
        tops = arithmetic.maximum(tops, both)
    top, mass = splat(simd.lane_max(tops)), splat(0.0)
    for at in range(0, end, LANES):
        shares = _power_of_two((load(scores + at, LANES) - top) * scale)
        store(scores + at, shares, LANES)
        mass = mass + shares
    if heads.kind == PAIRED:
        arithmetic.put_operand(scores, end, as_words(scores), end // 2, True)
    store(part, top * scale, LANES)
    store(part + MASS, mass, LANES)


@routine
def _power_of_two(x: Floats) -> Floats:
    """Within 3e-7 of 2^x, for x <= 0. Its chain of dependent steps is half as long as `arithmetic.exp`'s."""
    shifted = x + arithmetic.ROUNDER
    rest = x - (shifted - arithmetic.ROUNDER)
    square = rest * rest
    low = simd.fma(rest, splat(LN_2), splat(1.0))
    middle = simd.fma(rest, splat(LN_2**3 / 6), splat(LN_2**2 / 2))
    high = simd.fma(square, splat(LN_2**6 / 720), simd.fma(rest, splat(LN_2**5 / 120), splat(LN_2**4 / 24)))
    series = simd.fma(square * square, high, simd.fma(square, middle, low))
    power = as_floats(as_words(series) + (as_words(shifted) << 23))
    return simd.if_less(x, splat(LEAST_POWER), splat(0.0), power)


@routine
def _clear(total: Pointer, words: int) -> None:
    for at in range(0, words, LANES):
        store(total + at, splat(0.0 if at else NO_SCORE), LANES)


@routine
def _fold(total: Pointer, part: Pointer, words: int) -> None:
    old_top, new_top = load(total, LANES), load(part, LANES)
    top = arithmetic.maximum(old_top, new_top)
    old, new = _power_of_two(old_top - top), _power_of_two(new_top - top)
    store(total, top, LANES)
    for at in range(MASS, words, LANES):
        store(total + at, simd.fma(load(part + at, LANES), new, load(total + at, LANES) * old), LANES)


@routine
def _finish(total: Pointer, dim: int, out: Pointer) -> None:
    mass = simd.lane_sum(load(total + MASS, LANES))
    for at in range(0, dim, LANES):
        store(out + at, load(total + MIX + at, LANES) / mass, dim - at)
