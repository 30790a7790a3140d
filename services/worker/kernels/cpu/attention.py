"""Absorbed latent attention, in one form for prefill and decode.

A row's keys are cut into splits of SPLIT. Each split yields a part: per head its top score, its
sum of shares, and its mix of values. Parts are folded in ascending order, so the bits are the same
whether one thread takes the whole row or, when rows are few, all threads share it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.kernels.cpu import arithmetic, simd, tiles
from fourstroke.worker.kernels.cpu.latents import BF16, FLOAT32, Latent, decode, entry_at, store_latents
from fourstroke.worker.kernels.cpu.machine import Array, Machine, as_vector
from fourstroke.worker.kernels.cpu.matmul import Matrix
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, as_words, load, splat, start, store
from fourstroke.worker.kernels.cpu.target import HAS_BF16_DOT, kernel, routine
from fourstroke.worker.kernels.cpu.threads import share
from fourstroke.worker.kernels.cpu.tiles import PAIRED, PANEL, PLAIN, TILE_ROWS
from fourstroke.worker.kernels.formats import round_up
from fourstroke.worker.kernels.interface import Attention, Rows
from fourstroke.worker.models.config import AttentionConfig

# Whole tiles. Without BF16 dot products a split is widened to float32, and has to fit the level-2 cache.
SPLIT = (22 if HAS_BF16_DOT else 16) * TILE_ROWS
SHARED_ROWS_PER_THREAD = 4  # with more rows than this, whole rows keep the threads busy
MOST_SHARED_PARTS = 1024
NO_PICKS = np.zeros((0, 0), np.int32)
NO_LOG_SUMS = np.zeros((0, 0), np.float32)


class CpuAttention(Attention[Array]):
    def __init__(
        self,
        machine: Machine,
        config: AttentionConfig,
        latent: Latent,
        norm_weight: Tensor,
        eps: float,
        up: Tensor,
    ) -> None:
        self.machine, self.config, self.latent = machine, config, latent
        self.norm_weight, self.eps = as_vector(norm_weight), eps
        per_head = up.unflatten(0, (config.heads, -1))
        self.absorb = Matrix(machine, lambda head: per_head[head, : config.nope_dim].T, config.heads)
        self.value_up = Matrix(machine, lambda head: per_head[head, config.nope_dim :], config.heads)
        self.part_words = 2 * round_up(config.heads, LANES) + config.heads * round_up(
            config.latent_rank, PANEL
        )

    def store(self, latents: Array, turns: Array, cache: Array, rows: Rows[Array]) -> None:
        store_latents(
            np.ascontiguousarray(latents), self.norm_weight, self.eps, turns, rows.positions, rows.slots,
            rows.block_tables, self.latent, cache,
        )  # fmt: skip

    def attend(
        self, queries: Array, picks: Array | None, turns: Array, cache: Array, rows: Rows[Array]
    ) -> Array:
        return self._run(queries, picks, turns, cache, rows, NO_LOG_SUMS)

    def attend_part(
        self, queries: Array, picks: Array | None, turns: Array, cache: Array, rows: Rows[Array]
    ) -> tuple[Array, Tensor]:
        log_sums = np.full((len(queries), self.config.heads), -np.inf, np.float32)
        return self._run(queries, picks, turns, cache, rows, log_sums), torch.from_numpy(log_sums)

    def _run(
        self,
        queries: Array,
        picks: Array | None,
        turns: Array,
        cache: Array,
        rows: Rows[Array],
        log_sums: Array,
    ) -> Array:
        count, threads = len(queries), self.machine.threads
        heads = queries.reshape(count * self.config.heads, -1)
        absorbed = self.absorb(heads)
        splits = -(-(rows.longest if picks is None else min(rows.longest, picks.shape[1])) // SPLIT)
        few = count <= SHARED_ROWS_PER_THREAD * threads and count * splits <= MOST_SHARED_PARTS
        shared_splits = splits if few else 1
        thread_words = SPLIT * self.latent.width + 2 * self.part_words
        shared_words = count * splits * self.part_words if shared_splits > 1 else 0
        # A row's mix replaces its absorbed queries, which are no longer needed by then.
        _attend(
            absorbed, heads, turns, NO_PICKS if picks is None else picks, rows.positions, rows.slots,
            rows.block_tables, cache, self.latent, self.config.softmax_scale, self.machine.paired,
            shared_splits, self.machine.scratch(threads * thread_words + shared_words), thread_words,
            self.part_words, threads, log_sums,
        )  # fmt: skip
        return self.value_up(absorbed).reshape(count, -1)


@kernel
def _attend(
    absorbed: Array, queries: Array, turns: Array, picks: Array, positions: Array, slots: Array,
    block_tables: Array, cache: Array, latent: Latent, scale: float, paired: bool, shared_splits: int,
    scratch: Array, thread_words: int, part_words: int, threads: int, log_sums: Array,
) -> None:  # fmt: skip
    tickets = np.zeros(1, np.int64)
    shared = scratch[threads * thread_words :]
    share(
        _take_tasks, threads, len(positions) * shared_splits > 1,
        absorbed, queries, turns, picks, positions, slots, block_tables, cache, latent, scale, paired,
        shared_splits, scratch, thread_words, shared, part_words, tickets, log_sums,
    )  # fmt: skip
    if shared_splits > 1:
        heads = len(absorbed) // len(positions)
        for row in range(len(positions)):
            total = as_floats(start(shared)) + row * shared_splits * part_words
            seen = _keys_seen(positions[row], picks)
            for split in range(1, -(-seen // SPLIT)):
                _fold(total, total + split * part_words, heads, latent.rank)
            _finish(total, heads, latent.rank, seen, start(absorbed[row * heads]))
            _note_log_sums(total, seen, log_sums, row)


@routine
def _keys_seen(position: int, picks: Array) -> int:
    return min(position + 1, picks.shape[1]) if picks.size else position + 1


@routine
def _take_tasks(
    thread: int, absorbed: Array, queries: Array, turns: Array, picks: Array, positions: Array, slots: Array,
    block_tables: Array, cache: Array, latent: Latent, scale: float, paired: bool, shared_splits: int,
    scratch: Array, thread_words: int, shared: Array, part_words: int, tickets: Array,
    log_sums: Array,
) -> None:  # fmt: skip
    """A task is one split of a row if splits are shared, else a whole row."""
    heads = len(absorbed) // len(positions)
    own = start(scratch) + thread * thread_words
    own_total = as_floats(own)
    own_part, decoded = own_total + part_words, own + 2 * part_words
    columns = simd.stack(np.uint32, -(-heads // LANES) * LANES * latent.width)
    addresses = simd.stack(np.int64, SPLIT + TILE_ROWS)
    laid_row = -1
    while True:
        task = simd.claim(start(tickets))
        if task >= len(positions) * shared_splits:
            return
        row, first_split = divmod(task, shared_splits)
        seen = _keys_seen(positions[row], picks)
        end = min(seen, (first_split + 1) * SPLIT) if shared_splits > 1 else seen
        for first in range(first_split * SPLIT, end, SPLIT):
            if row != laid_row:
                _lay_queries(
                    absorbed, queries, row * heads, heads, start(turns[row]), latent, paired, columns
                )
                laid_row = row
            count = min(SPLIT, seen - first)
            _find_keys(
                picks, row, first, count, slots[row], block_tables, cache, latent, paired, decoded, addresses
            )
            part = own_part if first else own_total
            if shared_splits > 1:
                part = as_floats(start(shared)) + task * part_words
            _attend_split(columns, addresses, count, heads, latent, scale, paired, part)
            if shared_splits == 1 and first:
                _fold(own_total, own_part, heads, latent.rank)
        if shared_splits == 1:
            _finish(own_total, heads, latent.rank, seen, start(absorbed[row * heads]))
            _note_log_sums(own_total, seen, log_sums, row)


@routine
def _note_log_sums(total: Pointer, seen: int, log_sums: Array, row: int) -> None:
    heads = log_sums.shape[1]
    for head in range(heads if seen else 0):
        log_sums[row, head] = total[head] + math.log(total[-(-heads // LANES) * LANES + head])


@routine
def _lay_queries(
    absorbed: Array, queries: Array, first: int, heads: int, turns: Pointer, latent: Latent, paired: bool,
    columns: Pointer,
) -> None:  # fmt: skip
    """Write a row's queries as [groups of 16 heads, words of a key, 16 heads]."""
    words = latent.width // 2 if paired else latent.width
    query, operand = simd.stack(np.float32, latent.width), simd.stack(np.uint32, words)
    for head in range(-(-heads // LANES) * LANES):
        used = 0
        if head < heads:
            used = latent.rank + latent.rope_dim
            arithmetic.copy(start(absorbed[first + head]), latent.rank, query, latent.rank)
            rope = start(queries[first + head]) + (queries.shape[1] - latent.rope_dim)
            arithmetic.rotate(rope, turns, latent.rope_dim // 2, latent.interleaved != 0, query + latent.rank)
        arithmetic.put_operand(query, used, operand, words, paired)
        column = columns + head // LANES * words * LANES + head % LANES
        for word in range(words):
            column[word * LANES] = operand[word]


@routine
def _find_keys(
    picks: Array, row: int, first: int, count: int, slot: int, block_tables: Array, cache: Array,
    latent: Latent, paired: bool, decoded: Pointer, addresses: Pointer,
) -> None:  # fmt: skip
    """Point at each key: in the cache if products can read its format, else at a decoded copy."""
    in_place = latent.format == (BF16 if paired else FLOAT32)
    key = simd.stack(np.float32, latent.width + LANES)
    words = latent.width // 2 if paired else latent.width
    for index in range(count):
        position = picks[row, first + index] if picks.size else first + index
        entry = entry_at(cache, block_tables, slot, position)
        copy = decoded + index * words
        addresses[index] = simd.address_of(entry) if in_place else simd.address_of(copy)
        if not in_place:
            decode(entry, latent, key if paired else as_floats(copy))
            if paired:
                arithmetic.put_operand(key, latent.width, copy, words, True)
    for index in range(count, SPLIT + TILE_ROWS):  # tiles overrun, and must meet no unwritten slot
        addresses[index] = addresses[count - 1]


@routine
def _attend_split(
    columns: Pointer, addresses: Pointer, count: int, heads: int, latent: Latent, scale: float, paired: bool,
    part: Pointer,
) -> None:  # fmt: skip
    """A part is [top score per lane | sum of shares per lane | heads, padded rank]."""
    kind, values_per_word = (PAIRED, 2) if paired else (PLAIN, 1)
    words, lanes, stride = (
        latent.width // values_per_word,
        -(-heads // LANES) * LANES,
        -(-latent.rank // PANEL) * PANEL,
    )
    scores = simd.stack(np.float32, SPLIT * LANES)
    for group in range(0, heads, LANES):
        for key in range(0, count, TILE_ROWS):
            tiles.score_tile(
                kind, addresses + key, columns + group * words, words // LANES, scores + key * LANES
            )
        steps = _softmax(scores, count, scale, paired, part + group, part + lanes + group)
        group_end = min(group + LANES, heads)
        for column in range(0, stride, PANEL):
            head = group
            for tiles_left in range(-((group - group_end) // TILE_ROWS), 0, -1):
                height = (group_end - head) // tiles_left
                mix = part + 2 * lanes + head * stride + column
                shares = as_words(scores) + (head - group)
                tiles.mix_tile(kind, height, shares, addresses, column // values_per_word, steps, mix, stride)
                head += height


@routine
def _softmax(
    scores: Pointer, count: int, scale: float, paired: bool, top_out: Pointer, sum_out: Pointer
) -> int:
    """Turn scores [keys, 16 heads] into unnormalised shares in place, and return their steps."""
    top = load(scores, LANES)
    for key in range(1, count):
        top = arithmetic.maximum(top, load(scores + key * LANES, LANES))
    total = splat(0.0)
    for key in range(0, count, 2):
        even = arithmetic.exp((load(scores + key * LANES, LANES) - top) * scale)
        odd = (
            arithmetic.exp((load(scores + (key + 1) * LANES, LANES) - top) * scale)
            if key + 1 < count
            else splat(0.0)
        )
        total = total + (even + odd)
        if paired:
            store(as_words(scores) + key // 2 * LANES, arithmetic.pair_up(even, odd), LANES)
        else:
            store(scores + key * LANES, even, LANES)
            store(scores + (key + 1) * LANES, odd, LANES)
    store(top_out, top * scale, LANES)
    store(sum_out, total, LANES)
    return (count + 1) // 2 if paired else count


@routine
def _fold(total: Pointer, part: Pointer, heads: int, rank: int) -> None:
    lanes, stride = -(-heads // LANES) * LANES, -(-rank // PANEL) * PANEL
    old_gains, new_gains = simd.stack(np.float32, lanes), simd.stack(np.float32, lanes)
    for at in range(0, lanes, LANES):
        old_top, new_top = load(total + at, LANES), load(part + at, LANES)
        top = arithmetic.maximum(old_top, new_top)
        old, new = arithmetic.exp(old_top - top), arithmetic.exp(new_top - top)
        store(total + at, top, LANES)
        store(
            total + lanes + at,
            load(total + lanes + at, LANES) * old + load(part + lanes + at, LANES) * new,
            LANES,
        )
        store(old_gains + at, old, LANES)
        store(new_gains + at, new, LANES)
    for head in range(heads):
        old, new = splat(old_gains[head]), splat(new_gains[head])
        first = 2 * lanes + head * stride
        for at in range(first, first + stride, LANES):
            store(total + at, simd.fma(load(part + at, LANES), new, load(total + at, LANES) * old), LANES)


@routine
def _finish(total: Pointer, heads: int, rank: int, seen: int, out: Pointer) -> None:
    lanes, stride = -(-heads // LANES) * LANES, -(-rank // PANEL) * PANEL
    for head in range(heads):
        mix, gain = total + 2 * lanes + head * stride, 1 / total[lanes + head]
        for at in range(0, rank, LANES):
            store(out + head * rank + at, load(mix + at, LANES) * gain if seen else splat(0.0), rank - at)
