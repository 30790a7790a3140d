"""Absorbed latent attention, in one form for prefill and decode.

A row's keys are cut into splits of SPLIT. Each split yields a part: per head its top score, its
sum of shares, and its mix of values. Parts are folded in ascending order, so the bits are the same
whether one thread takes the whole row or, when rows are few, all threads share it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.config.formats import round_up
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.kernels.cpu import arithmetic, simd
from fourstroke.worker.kernels.cpu.latents import Latent, store_latents
from fourstroke.worker.kernels.cpu.machine import Array, Machine, as_vector
from fourstroke.worker.kernels.cpu.matmul import Matrix
from fourstroke.worker.kernels.cpu.records import as_record, read_record
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, load, splat, start, store
from fourstroke.worker.kernels.cpu.splits import SPLIT, attend_split, find_keys, lay_queries
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import share
from fourstroke.worker.kernels.cpu.tiles import TILE_ROWS
from fourstroke.worker.kernels.interface import Attention, ForwardBatch
from fourstroke.worker.kernels.weights import Weight

SHARED_ROWS_PER_THREAD = 4  # with more rows than this, whole rows keep the threads busy
MOST_SHARED_PARTS = 1024
NO_TOPK = np.zeros((0, 0), np.int32)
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
        self.record = as_record(latent)
        self.norm_weight, self.eps = as_vector(norm_weight), eps
        per_head = up.unflatten(0, (config.heads, -1))
        self.absorb = Matrix(machine, lambda head: per_head[head, : config.nope_dim].T, config.heads)
        self.value_up = Matrix(machine, lambda head: per_head[head, config.nope_dim :], config.heads)
        self.part_words = 2 * round_up(config.heads, LANES) + config.heads * latent.padded_rank
        self._balance(np.ones(latent.rank + latent.rope_dim, np.float32))

    def expect(self, input_sizes: Tensor, down: Weight, bias: Tensor | None) -> None:
        sizes = (down.dense().float() * input_sizes.float()).norm(dim=1)
        self._balance(as_vector(sizes if bias is None else sizes.hypot(bias.float())))

    def _balance(self, sizes: Array) -> None:
        """Keys are cached times `gains`. Queries and mixed values are multiplied by `undo`."""
        sizes[: self.latent.rank] *= abs(self.norm_weight)
        self.gains = self.latent.gains_for(sizes)
        self.undo = 1 / self.gains

    def store(self, latents: Array, cos_sin: Array, cache: Array, rows: ForwardBatch[Array]) -> None:
        store_latents(
            np.ascontiguousarray(latents), self.norm_weight, self.eps, self.gains, cos_sin, rows.positions,
            rows.slots, rows.block_tables, self.record, cache,
        )  # fmt: skip

    def attend(
        self,
        queries: Array,
        topk_indices: Array | None,
        cos_sin: Array,
        cache: Array,
        rows: ForwardBatch[Array],
    ) -> Array:
        return self._run(queries, topk_indices, cos_sin, cache, rows, NO_LOG_SUMS)

    def attend_part(
        self,
        queries: Array,
        topk_indices: Array | None,
        cos_sin: Array,
        cache: Array,
        rows: ForwardBatch[Array],
    ) -> tuple[Array, Tensor]:
        log_sums = np.full((len(queries), self.config.heads), -np.inf, np.float32)
        return self._run(queries, topk_indices, cos_sin, cache, rows, log_sums), torch.from_numpy(log_sums)

    def _run(
        self,
        queries: Array,
        topk_indices: Array | None,
        cos_sin: Array,
        cache: Array,
        rows: ForwardBatch[Array],
        log_sums: Array,
    ) -> Array:
        count, threads = len(queries), self.machine.threads
        heads = queries.reshape(count * self.config.heads, -1)
        absorbed = self.absorb(heads)
        splits = -(
            -(rows.longest if topk_indices is None else min(rows.longest, topk_indices.shape[1])) // SPLIT
        )
        few = count <= SHARED_ROWS_PER_THREAD * threads and count * splits <= MOST_SHARED_PARTS
        shared_splits = splits if few else 1
        thread_words = SPLIT * self.latent.width + 2 * self.part_words
        shared_words = count * splits * self.part_words if shared_splits > 1 else 0
        # A row's mix replaces its absorbed queries, which are no longer needed by then.
        _attend(
            absorbed, heads, cos_sin, NO_TOPK if topk_indices is None else topk_indices,
            rows.positions, rows.slots,
            rows.block_tables, cache, self.record, self.undo, self.config.softmax_scale,
            shared_splits, self.machine.scratch(threads * thread_words + shared_words), thread_words,
            self.part_words, threads, log_sums,
        )  # fmt: skip
        return self.value_up(absorbed).reshape(count, -1)


@kernel
def _attend(
    absorbed: Array, queries: Array, cos_sin: Array, topk_indices: Array, positions: Array, slots: Array,
    block_tables: Array, cache: Array, record: Array, undo: Array, scale: float, shared_splits: int,
    scratch: Array, thread_words: int, part_words: int, threads: int, log_sums: Array,
) -> None:  # fmt: skip
    latent, tickets = read_record(Latent, record, 0), simd.counters(1)
    shared = scratch[threads * thread_words :]
    share(
        _take_tasks, threads, len(positions) * shared_splits > 1,
        absorbed, queries, cos_sin, topk_indices, positions, slots, block_tables, cache, latent, undo, scale,
        shared_splits, scratch, thread_words, shared, part_words, tickets, log_sums,
    )  # fmt: skip
    if shared_splits > 1:
        heads = len(absorbed) // len(positions)
        for row in range(len(positions)):
            total = as_floats(start(shared)) + row * shared_splits * part_words
            seen = _keys_seen(positions[row], topk_indices)
            for split in range(1, -(-seen // SPLIT)):
                _fold(total, total + split * part_words, heads, latent.padded_rank)
            _finish(total, heads, latent, undo, seen, start(absorbed[row * heads]))
            _note_log_sums(total, seen, log_sums, row)


@routine
def _keys_seen(position: int, topk_indices: Array) -> int:
    return min(position + 1, topk_indices.shape[1]) if topk_indices.size else position + 1


@routine
def _take_tasks(
    thread: int, absorbed: Array, queries: Array, cos_sin: Array, topk_indices: Array,
    positions: Array, slots: Array,
    block_tables: Array, cache: Array, latent: Latent, undo: Array, scale: float, shared_splits: int,
    scratch: Array, thread_words: int, shared: Array, part_words: int, tickets: Pointer,
    log_sums: Array,
) -> None:  # fmt: skip
    """A task is one split of a row if splits are shared, else a whole row."""
    heads = len(absorbed) // len(positions)
    own = start(scratch) + thread * thread_words
    own_total = as_floats(own)
    own_part, decoded = own_total + part_words, own + 2 * part_words
    columns = simd.stack(np.uint32, -(-heads // LANES) * LANES * (latent.width + 2))
    addresses = simd.stack(np.int64, SPLIT + TILE_ROWS)
    laid_row = -1
    while True:
        task = simd.claim(tickets)
        if task >= len(positions) * shared_splits:
            return
        row, first_split = divmod(task, shared_splits)
        seen = _keys_seen(positions[row], topk_indices)
        end = min(seen, (first_split + 1) * SPLIT) if shared_splits > 1 else seen
        for first in range(first_split * SPLIT, end, SPLIT):
            if row != laid_row:
                lay_queries(absorbed, queries, row * heads, heads, start(cos_sin[row]), latent, undo, columns)
                laid_row = row
            count = min(SPLIT, seen - first)
            find_keys(
                topk_indices, row, first, count, slots[row], block_tables, cache, latent, decoded, addresses
            )
            part = own_part if first else own_total
            if shared_splits > 1:
                part = as_floats(start(shared)) + task * part_words
            attend_split(columns, addresses, count, heads, latent, scale, part)
            if shared_splits == 1 and first:
                _fold(own_total, own_part, heads, latent.padded_rank)
        if shared_splits == 1:
            _finish(own_total, heads, latent, undo, seen, start(absorbed[row * heads]))
            _note_log_sums(own_total, seen, log_sums, row)


@routine
def _note_log_sums(total: Pointer, seen: int, log_sums: Array, row: int) -> None:
    heads = log_sums.shape[1]
    for head in range(heads if seen else 0):
        log_sums[row, head] = total[head] + math.log(total[-(-heads // LANES) * LANES + head])


@routine
def _fold(total: Pointer, part: Pointer, heads: int, stride: int) -> None:
    lanes = -(-heads // LANES) * LANES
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
def _finish(total: Pointer, heads: int, latent: Latent, undo: Array, seen: int, out: Pointer) -> None:
    lanes, rank, stride = -(-heads // LANES) * LANES, latent.rank, latent.padded_rank
    for head in range(heads):
        mix, gain = total + 2 * lanes + head * stride, 1 / total[lanes + head]
        for at in range(0, rank, LANES):
            values = load(mix + at, LANES) * gain * load(start(undo) + at, LANES)
            store(out + head * rank + at, values if seen else splat(0.0), rank - at)
