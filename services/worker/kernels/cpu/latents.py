"""The latent cache: [blocks, block_size, bytes], one entry per token."""

from typing import NamedTuple

import numpy as np

from fourstroke.worker.kernels.cpu import arithmetic, simd
from fourstroke.worker.kernels.cpu.machine import Array
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, as_words, load, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import FEW_ROWS, share
from fourstroke.worker.kernels.cpu.tiles import PANEL
from fourstroke.worker.kernels.formats import FP8_GROUP, LATENT_SCALE_FLOOR, Formats, PackedLatent, round_up
from fourstroke.worker.models.config import AttentionConfig

FLOAT32, BF16, FP8 = range(3)


class Latent(NamedTuple):
    """As a key, a latent is [rank | rope_dim | zeros up to width]."""

    format: int
    rank: int
    rope_dim: int
    width: int
    interleaved: int
    scales_at: int  # byte offsets in an FP8 entry
    rope_at: int
    entry_bytes: int

    @classmethod
    def of(cls, config: AttentionConfig, formats: Formats) -> "Latent":
        rank, rope_dim, packed = config.latent_rank, config.rope_dim, PackedLatent.of(config)
        width = round_up(rank + rope_dim, PANEL)
        stored = FP8 if formats.fp8_latents else FLOAT32 if formats.dtype == "float32" else BF16
        size = packed.size if stored == FP8 else width * formats.value_bytes
        return cls(stored, rank, rope_dim, width, int(config.interleaved), packed.scales, packed.rope, size)


@routine
def entry_at(cache: Array, block_tables: Array, slot: int, position: int) -> Pointer:
    _, block_size, entry_bytes = cache.shape
    block, offset = divmod(np.uint32(position), np.uint32(block_size))
    return start(cache) + (np.int64(block_tables[slot, block]) * block_size + np.int64(offset)) * entry_bytes


@kernel
def store_latents(
    latents: Array, norm_weight: Array, eps: float, turns: Array, positions: Array, slots: Array,
    block_tables: Array, latent: Latent, cache: Array,
) -> None:  # fmt: skip
    share(
        _store_row, len(latents), len(latents) >= FEW_ROWS,
        latents, norm_weight, eps, turns, positions, slots, block_tables, latent, cache,
    )  # fmt: skip


@routine
def _store_row(
    row: int, latents: Array, norm_weight: Array, eps: float, turns: Array, positions: Array, slots: Array,
    block_tables: Array, latent: Latent, cache: Array,
) -> None:  # fmt: skip
    if positions[row] < 0:
        return
    source, entry = start(latents[row]), entry_at(cache, block_tables, slots[row], positions[row])
    rank, rope_dim = latent.rank, latent.rope_dim
    key = simd.stack(np.float32, latent.width)
    arithmetic.rms_normalise(source, start(norm_weight), rank, eps, key)
    arithmetic.rotate(source + rank, start(turns[row]), rope_dim // 2, latent.interleaved != 0, key + rank)
    if latent.format != FP8:
        arithmetic.put_operand(
            key, rank + rope_dim, as_words(entry), latent.entry_bytes // 4, latent.format == BF16
        )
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
    arithmetic.put_operand(key + rank, rope_dim, as_words(entry + latent.rope_at), rope_dim // 2, True)


@routine
def decode(entry: Pointer, latent: Latent, key: Pointer) -> None:
    """Write a BF16 or FP8 entry as `width` floats."""
    rank, used = latent.rank, latent.rank + latent.rope_dim
    if latent.format == BF16:
        arithmetic.widen_pairs(as_words(entry), latent.width // 2, key)
        return
    scales = as_floats(entry + latent.scales_at)
    for at in range(0, rank, LANES):
        store(
            key + at, arithmetic.fp8_values(load(entry + at, rank - at)) * scales[at // FP8_GROUP], rank - at
        )
    arithmetic.widen_pairs(as_words(entry + latent.rope_at), latent.rope_dim // 2, key + rank)
    for at in range(used, latent.width):
        key[at] = 0
