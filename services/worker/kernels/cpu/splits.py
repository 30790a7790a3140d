"""Latent attention of one row over one split of its keys.

A row's queries lie in groups of 16 heads, one to a lane: [words of a key | two units of integers].
"""

import numpy as np

from fourstroke.worker.kernels.cpu import arithmetic, integers, simd
from fourstroke.worker.kernels.cpu.cache_tiles import mix_tile, score_tile
from fourstroke.worker.kernels.cpu.latents import Latent, decode, entry_at, put_key
from fourstroke.worker.kernels.cpu.machine import Array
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
from fourstroke.worker.kernels.cpu.target import HAS_BF16_DOT, PREFERS_INTEGERS, routine
from fourstroke.worker.kernels.cpu.tiles import INTEGER, PAIRED, PANEL, PLAIN, TILE_ROWS

# Whole tiles, which have to fit the level-2 cache. More keys would also round integer shares more coarsely.
SPLIT = 264 if HAS_BF16_DOT else 192 if PREFERS_INTEGERS else 16 * TILE_ROWS


@routine
def lay_queries(
    absorbed: Array, queries: Array, first: int, heads: int, cos_sin: Pointer, latent: Latent, undo: Array,
    columns: Pointer,
) -> None:  # fmt: skip
    words, cut = latent.width // latent.per_word, latent.padded_rank
    query, operand = simd.stack(np.float32, latent.width), simd.stack(np.uint32, words + 2)
    for head in range(-(-heads // LANES) * LANES):
        own = first + min(head, heads - 1)  # spare lanes repeat the last head
        arithmetic.copy(start(absorbed[own]), latent.rank, query, latent.width)
        rope = start(queries[own]) + (queries.shape[1] - latent.rope_dim)
        arithmetic.rotate(rope, cos_sin, latent.rope_dim // 2, latent.interleaved != 0, query + cut)
        arithmetic.multiply(query, start(undo), latent.width, query)
        if latent.kind == INTEGER:
            for part, (at, count) in enumerate(((0, cut), (cut, latent.width - cut))):
                unit = as_floats(operand)[words + part] = integers.unit_for(query + at, count)
                integers.put(query + at, count, unit, operand + at // 2, count // 2)
        else:
            arithmetic.put_operand(query, latent.width, operand, words, latent.kind == PAIRED)
        column = columns + head // LANES * (words + 2) * LANES + head % LANES
        for word in range(words + 2):
            column[word * LANES] = operand[word]


@routine
def find_keys(
    topk_indices: Array, row: int, first: int, count: int, slot: int, block_tables: Array, cache: Array,
    latent: Latent, decoded: Pointer, addresses: Pointer,
) -> None:  # fmt: skip
    """Point at each key: in the cache if products can read its format, else at a decoded copy."""
    key = simd.stack(np.float32, latent.width + LANES)
    words = latent.width // latent.per_word
    for index in range(count):
        position = topk_indices[row, first + index] if topk_indices.size else first + index
        entry = entry_at(cache, block_tables, slot, position)
        if latent.stored_as == latent.kind:
            addresses[index] = simd.address_of(entry)
            continue
        copy = decoded + index * words
        addresses[index] = simd.address_of(copy)
        if latent.kind == PLAIN:
            decode(entry, latent, as_floats(copy))
        else:
            decode(entry, latent, key)
            put_key(key, latent, latent.kind, copy)
    for index in range(count, SPLIT + TILE_ROWS):  # tiles overrun, and must meet no unwritten slot
        addresses[index] = addresses[count - 1]


@routine
def attend_split(
    columns: Pointer, addresses: Pointer, count: int, heads: int, latent: Latent, scale: float, part: Pointer
) -> None:
    """A part is [top score per lane | sum of shares per lane | heads, padded rank]."""
    lanes, words = -(-heads // LANES) * LANES, latent.width // latent.per_word
    scores, share_units = simd.stack(np.float32, (SPLIT + 1) * LANES), simd.stack(np.float32, LANES)
    key_units = simd.stack(np.float32, SPLIT)
    for group in range(0, heads, LANES):
        queries = columns + group * (words + 2)
        if latent.kind == INTEGER:
            _score_integers(queries, addresses, count, latent, scores, key_units)
        else:
            for key in range(0, count, TILE_ROWS):
                score_tile(latent.kind, addresses + key, queries, 0, words // LANES, scores + key * LANES)
        _softmax(scores, count, scale, part + group, part + lanes + group)
        if latent.kind == INTEGER:
            store(share_units, _round_shares(scores, count, key_units), LANES)
        elif latent.kind == PAIRED:
            for key in range(0, count, 2):
                even, odd = load(scores + key * LANES, LANES), load(scores + (key + 1) * LANES, LANES)
                store(as_words(scores) + key // 2 * LANES, arithmetic.pair_up(even, odd), LANES)
        mixes = part + 2 * lanes + group * latent.padded_rank
        _mix(as_words(scores), share_units, addresses, count, min(LANES, heads - group), latent, mixes)


@routine
def _score_integers(
    queries: Pointer, addresses: Pointer, count: int, latent: Latent, scores: Pointer, key_units: Pointer
) -> None:
    cut, words = latent.padded_rank // 2, latent.width // 2
    units = as_floats(queries) + words * LANES
    rope_scores = simd.stack(np.float32, TILE_ROWS * LANES)
    for first in range(0, count, TILE_ROWS):
        score_tile(INTEGER, addresses + first, queries, 0, cut // LANES, scores + first * LANES)
        score_tile(INTEGER, addresses + first, queries, cut, (words - cut) // LANES, rope_scores)
        for row in range(TILE_ROWS):
            key, own = simd.words_at(addresses[first + row]), scores + (first + row) * LANES
            unit = key_units[first + row] = integers.unit_of_key(key)
            rope_unit = integers.unit_of_key(key + cut)
            rope = integers.load_sums(rope_scores + row * LANES) * rope_unit
            # An infinite unit could give a score of -inf, which would hide the key.
            rope = rope * load(units + LANES, LANES) if rope_unit < np.inf else splat(np.nan)
            store(own, simd.fma(integers.load_sums(own) * unit, load(units, LANES), rope), LANES)


@routine
def _softmax(scores: Pointer, count: int, scale: float, top_out: Pointer, sum_out: Pointer) -> None:
    """Turn scores [keys, 16 heads] into unnormalised shares in place. Zeros follow, to complete a pair."""
    top, total = load(scores, LANES), splat(0.0)
    for key in range(1, count):
        top = arithmetic.maximum(top, load(scores + key * LANES, LANES))
    for key in range(count):
        share = arithmetic.exp((load(scores + key * LANES, LANES) - top) * scale)
        store(scores + key * LANES, share, LANES)
        total = total + share
    store(scores + count * LANES, splat(0.0), LANES)
    store(top_out, top * scale, LANES)
    store(sum_out, total, LANES)


@routine
def _round_shares(shares: Pointer, count: int, key_units: Pointer) -> Floats:
    """Returns their units. No value of a key exceeds LENGTH, so the shares may add up to twice that."""
    top = total = splat(0.0)
    for key in range(count):
        share = load(shares + key * LANES, LANES) * key_units[key]
        store(shares + key * LANES, share, LANES)
        top, total = arithmetic.maximum(top, share), total + share
    gains, rounded = splat(float(integers.LENGTH)) / arithmetic.maximum(top, total * 0.5), splat(0)
    for key in range(0, count, 2):
        even, odd = load(shares + key * LANES, LANES), load(shares + (key + 1) * LANES, LANES)
        pairs = integers.pair_up(even * gains, odd * gains)
        store(as_words(shares) + key // 2 * LANES, pairs, LANES)
        rounded = rounded + (pairs & 0xFFFF) + (pairs >> 16)
    return total / simd.from_integers(rounded)  # equal shares all round one way, which this undoes


@routine
def _mix(
    shares: Pointer, units: Pointer, addresses: Pointer, count: int, heads: int, latent: Latent, out: Pointer
) -> None:
    stride, steps = latent.padded_rank, -(-count // latent.per_word)
    for column in range(0, stride, PANEL):
        head, offset = 0, column // latent.per_word
        for tiles_left in range(-(-heads // TILE_ROWS), 0, -1):
            height, mixes = (heads - head) // tiles_left, out + head * stride + column
            mix_tile(latent.kind, height, shares + head, addresses, offset, steps, mixes, stride)
            head += height
        for head in range(heads if latent.kind == INTEGER else 0):
            for half in (0, LANES):
                mix = out + head * stride + column + half
                store(mix, integers.load_sums(mix) * units[head], LANES)
