"""The latent cache: [blocks, block_size, bytes], one entry per token."""

from typing import NamedTuple

import numpy as np

from fourstroke.worker.config.formats import FP8_GROUP, LATENT_SCALE_FLOOR, Formats, PackedLatent, round_up
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.kernels.cpu import arithmetic, integers, simd
from fourstroke.worker.kernels.cpu.balance import shifts_for
from fourstroke.worker.kernels.cpu.machine import Array, Machine
from fourstroke.worker.kernels.cpu.records import read_record
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, as_words, load, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import FEW_ROWS, share
from fourstroke.worker.kernels.cpu.tiles import INTEGER, PAIRED, PANEL, PLAIN

FP8 = -1


class Latent(NamedTuple):
    """As a key, a latent is [rank | rope_dim], each padded with zeros to whole panels."""

    kind: int  # of the products that read it
    stored_as: int  # a kind, or FP8
    rank: int
    rope_dim: int
    padded_rank: int
    width: int
    per_word: int  # values of a key
    interleaved: int
    scales_at: int  # byte offsets in an FP8 entry
    rope_at: int
    entry_bytes: int

    @classmethod
    def of(cls, config: AttentionConfig, formats: Formats, machine: Machine) -> "Latent":
        rank, rope_dim, packed = config.latent_rank, config.rope_dim, PackedLatent.of(config)
        width = round_up(rank, PANEL) + round_up(rope_dim, PANEL)
        kind = PAIRED if machine.paired else INTEGER if machine.integer else PLAIN
        stored_as = FP8 if formats.fp8_latents else PAIRED if kind == PLAIN and not machine.exact else kind
        return cls(
            kind, stored_as, rank, rope_dim, round_up(rank, PANEL), width, 1 if kind == PLAIN else 2,
            int(config.interleaved), packed.scales, packed.rope,
            packed.size if stored_as == FP8 else width * formats.value_bytes,
        )  # fmt: skip

    def gains_for(self, sizes: Array) -> Array:
        """[width] powers of two that even out a key whose [rank | rope_dim] channels have these sizes."""
        log_sizes = np.log2(np.where(sizes > 0, sizes, np.nan))
        rope, gains = log_sizes[self.rank :], np.ones(self.width, np.float32)
        partners = rope.reshape(-1, 2)[:, ::-1] if self.interleaved else rope.reshape(2, -1)[::-1]
        gains[: self.rank] = np.exp2(-shifts_for(log_sizes[: self.rank]))
        gains[self.padded_rank :][: self.rope_dim] = np.exp2(-shifts_for(np.fmax(rope, partners.ravel())))
        return gains


@routine
def entry_at(cache: Array, block_tables: Array, slot: int, position: int) -> Pointer:
    _, block_size, entry_bytes = cache.shape
    block, offset = divmod(np.uint32(position), np.uint32(block_size))
    return start(cache) + (np.int64(block_tables[slot, block]) * block_size + np.int64(offset)) * entry_bytes


@kernel
def store_latents(
    latents: Array, norm_weight: Array, eps: float, gains: Array, cos_sin: Array, positions: Array,
    slots: Array, block_tables: Array, record: Array, cache: Array,
) -> None:  # fmt: skip
    latent = read_record(Latent, record, 0)
    share(
        _store_row, len(latents), len(latents) >= FEW_ROWS,
        latents, norm_weight, eps, gains, cos_sin, positions, slots, block_tables, latent, cache,
    )  # fmt: skip


@routine
def _store_row(
    row: int, latents: Array, norm_weight: Array, eps: float, gains: Array, cos_sin: Array, positions: Array,
    slots: Array, block_tables: Array, latent: Latent, cache: Array,
) -> None:  # fmt: skip
    if positions[row] < 0:
        return
    source, entry = start(latents[row]), entry_at(cache, block_tables, slots[row], positions[row])
    rank, rope_dim = latent.rank, latent.rope_dim
    key = simd.stack(np.float32, latent.width)
    arithmetic.rms_normalise(source, start(norm_weight), rank, eps, key)
    rope = key + latent.padded_rank
    arithmetic.rotate(source + rank, start(cos_sin[row]), rope_dim // 2, latent.interleaved != 0, rope)
    arithmetic.multiply(key, start(gains), rank, key)
    arithmetic.multiply(rope, start(gains) + latent.padded_rank, rope_dim, rope)
    if arithmetic.overflows(key, rank) or arithmetic.overflows(rope, rope_dim):
        arithmetic.fill(key, latent.width, np.nan)  # an infinite key could score -inf, and go unnoticed
    if latent.stored_as != FP8:
        put_key(key, latent, latent.stored_as, as_words(entry))
        return
    scales = as_floats(entry + latent.scales_at)
    for at in range(0, rank, FP8_GROUP):
        scales[at // FP8_GROUP] = arithmetic.fp8_scale(
            key + at, min(FP8_GROUP, rank - at), LATENT_SCALE_FLOOR
        )
    for at in range(0, rank, LANES):
        store(
            entry + at, arithmetic.fp8_codes(load(key + at, rank - at) / scales[at // FP8_GROUP]), rank - at
        )
    arithmetic.put_operand(rope, rope_dim, as_words(entry + latent.rope_at), rope_dim // 2, True)


@routine
def put_key(key: Pointer, latent: Latent, kind: int, target: Pointer) -> None:
    """Write floats as products of that kind read them."""
    per_word, cut = 1 if kind == PLAIN else 2, latent.padded_rank
    for first, count, room in ((0, latent.rank, cut), (cut, latent.rope_dim, latent.width - cut)):
        if kind == INTEGER:  # with a unit for each part, because their sizes can be far apart
            integers.put_key(key + first, count, target + first // 2, room // 2)
        else:
            arithmetic.put_operand(
                key + first, count, target + first // per_word, room // per_word, per_word == 2
            )


@routine
def decode(entry: Pointer, latent: Latent, key: Pointer) -> None:
    """Write a BF16 or FP8 entry as `width` floats."""
    rank, cut = latent.rank, latent.padded_rank
    if latent.stored_as == PAIRED:
        arithmetic.widen_pairs(as_words(entry), latent.width // 2, key)
        return
    scales = as_floats(entry + latent.scales_at)
    for at in range(0, rank, LANES):
        store(
            key + at, arithmetic.fp8_values(load(entry + at, rank - at)) * scales[at // FP8_GROUP], rank - at
        )
    arithmetic.widen_pairs(as_words(entry + latent.rope_at), latent.rope_dim // 2, key + cut)
    for first, end in ((rank, cut), (cut + latent.rope_dim, latent.width)):
        for at in range(first, end):
            key[at] = 0
