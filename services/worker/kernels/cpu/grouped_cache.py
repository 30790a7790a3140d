"""The cache of grouped-query attention: [blocks, kv_heads, keys and values, words].

Both halves lie as a product reads them. Keys are [dim, tokens] and values [tokens, dim]; in BF16, a word
pairs two neighbours along the first of these axes.
"""

import math
from typing import NamedTuple

import numpy as np

from fourstroke.worker.config.formats import Formats, round_up
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.kernels.cpu import arithmetic, simd
from fourstroke.worker.kernels.cpu.arithmetic import HIGH_HALF
from fourstroke.worker.kernels.cpu.machine import CACHE_LINE, Array, Machine, aligned_bytes
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, load, splat, start, store
from fourstroke.worker.kernels.cpu.target import routine
from fourstroke.worker.kernels.cpu.tiles import PAIRED, PLAIN, WIDENED

QUERY_NORM, KEY_NORM = range(2)
LOW_HALF = 0xFFFF


class Heads(NamedTuple):
    kv_heads: int
    group: int
    dim: int
    kind: int  # of the products
    per_word: int  # values
    block_size: int
    pitch: int  # tokens that a block has room for: whole pairs

    @classmethod
    def of(cls, config: GroupedConfig, formats: Formats, machine: Machine) -> "Heads":
        kind = PLAIN if machine.exact else PAIRED if machine.paired else WIDENED
        per_word, size = 4 // formats.value_bytes, formats.block_size
        return cls(config.kv_heads, config.group, config.dim, kind, per_word, size, round_up(size, per_word))

    def allocate(self, layers: int, blocks: int) -> Array:
        """Products load whole vectors, so the last one may reach past the end."""
        shape = layers, blocks, self.kv_heads, 2, self.pitch * self.dim // self.per_word
        return aligned_bytes(4 * math.prod(shape) + CACHE_LINE)[:-CACHE_LINE].view(np.uint32).reshape(shape)


@routine
def keys_at(cache: Array, block: int, kv_head: int) -> Pointer:
    """The values follow, `cache.shape[3]` words on."""
    return start(cache) + (np.int64(block) * cache.shape[1] + kv_head) * 2 * cache.shape[3]


@routine
def prepare_head(
    source: Pointer, norms: Array, norm: int, eps: float, cos_sin: Pointer, dim: int, target: Pointer
) -> None:
    """Normalise, if the model has `norms`, and rotate."""
    if norms.size:
        arithmetic.rms_normalise(source, start(norms) + norm * dim, dim, eps, target)
        source = target
    pairs = dim // 2
    for at in range(0, pairs, LANES):
        left = pairs - at
        first, second = load(source + at, left), load(source + pairs + at, left)
        cos, sin = load(cos_sin + at, left), load(cos_sin + pairs + at, left)
        store(target + at, first * cos - second * sin, left)
        store(target + pairs + at, second * cos + first * sin, left)


@routine
def store_head(
    kv_head: int, projected: Array, norms: Array, eps: float, cos_sin: Array, positions: Array, slots: Array,
    block_tables: Array, heads: Heads, cache: Array,
) -> None:  # fmt: skip
    """All rows of one head, because neighbouring tokens share words."""
    dim, words = heads.dim, heads.dim // heads.per_word
    key, operand = simd.stack(np.float32, dim), simd.stack(np.uint32, words)
    zeros = simd.stack(np.float32, dim)
    arithmetic.fill(zeros, dim, 0.0)
    for row in range(len(positions)):
        if positions[row] < 0:
            continue
        block, place = divmod(positions[row], heads.block_size)
        keys = keys_at(cache, block_tables[slots[row], block], kv_head)
        source = start(projected) + row * projected.shape[1] + (heads.kv_heads * heads.group + kv_head) * dim
        prepare_head(source, norms, KEY_NORM, eps, start(cos_sin) + row * dim, dim, key)
        value = source + heads.kv_heads * dim
        if arithmetic.overflows(key, dim) or arithmetic.overflows(value, dim):
            # Only the score may carry it: earlier rows mask that, but multiply the value by zero.
            arithmetic.fill(key, dim, np.nan)
            value = zeros
        arithmetic.put_operand(key, dim, operand, words, heads.per_word == 2)
        for word in range(words):
            keys[word * heads.pitch + place] = operand[word]
        line = keys + cache.shape[3] + place // heads.per_word * dim
        _store_value(value, place, heads, line)


@routine
def _store_value(source: Pointer, place: int, heads: Heads, line: Pointer) -> None:
    for at in range(0, heads.dim, LANES):
        left = heads.dim - at
        value = load(source + at, left)
        if heads.per_word == 1:
            store(as_floats(line) + at, value, left)
        elif place % 2:
            store(line + at, load(line + at, left) & LOW_HALF | arithmetic.pair_up(splat(0.0), value), left)
        else:
            kept = (
                HIGH_HALF if place + 1 < heads.block_size else 0
            )  # no token ever pairs with an odd last one
            store(line + at, load(line + at, left) & kept | arithmetic.pair_up(value, splat(0.0)), left)
