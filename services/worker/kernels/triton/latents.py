"""The latent cache, plain or packed as FP8: writing an entry, and reading entries back."""

from dataclasses import dataclass

import triton.language as tl

from fourstroke.worker.kernels import formats
from fourstroke.worker.kernels.formats import FP8_GROUP, Formats, PackedLatent
from fourstroke.worker.kernels.triton.device import ceil_div, helper, kernel, padded
from fourstroke.worker.kernels.triton.numerics import (
    load_rotated,
    load_rows,
    locate,
    locate_rows,
    quantise,
    store_rows,
    widen,
)
from fourstroke.worker.models.config import AttentionConfig

SCALE_FLOOR = tl.constexpr(formats.LATENT_SCALE_FLOOR)


@dataclass(frozen=True)
class LatentEntry:
    """One token's entry. Offsets count elements of the cache, which are bytes if it is packed."""

    packed: bool
    page_tokens: int
    scales: int
    rope: int
    size: int
    padded_latent: int
    padded_rope: int
    group: int  # latent values under one scale, and in one load
    groups: int

    @classmethod
    def of(cls, config: AttentionConfig, formats: Formats) -> "LatentEntry":
        plain = PackedLatent(0, config.latent_rank, config.latent_rank + config.rope_dim)
        layout = PackedLatent.of(config) if formats.fp8_latents else plain
        latent = padded(config.latent_rank)
        group = min(latent, FP8_GROUP)
        offsets = layout.scales, layout.rope, layout.size
        widths = latent, padded(config.rope_dim), group, ceil_div(config.latent_rank, group)
        return cls(formats.fp8_latents, formats.block_size, *offsets, *widths)


@helper
def _rope_pointers(cache: tl.tensor, entries: tl.tensor, E: tl.constexpr) -> tl.tensor:
    if E.packed:
        pointers = cache.to(tl.pointer_type(tl.bfloat16)) + entries * (E.size // 2) + E.rope // 2
    else:
        pointers = cache + entries * E.size + E.rope
    return pointers


@helper
def _scale_pointers(cache: tl.tensor, entries: tl.tensor, E: tl.constexpr) -> tl.tensor:
    return cache.to(tl.pointer_type(tl.float32)) + entries * (E.size // 4) + E.scales // 4


@kernel
def store_latents(
    latents: tl.tensor,
    norm: tl.tensor,
    turns: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    count: int,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    C: tl.constexpr,
    E: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Norm, RoPE, quantisation and the write, in one pass."""
    rows = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    real, pages, places = locate_rows(rows, count, positions, slots, tables, table_width, E.page_tokens)
    entries = pages * E.page_tokens + places
    latents += rows * STRIDE

    columns = tl.arange(0, E.padded_latent)
    values = load_rows(latents, real, C.latent_rank, E.padded_latent).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / C.latent_rank + EPS)[:, None]
    values *= tl.load(norm + columns, mask=columns < C.latent_rank, other=0.0)[None, :]
    if E.packed:
        GROUPS: tl.constexpr = E.padded_latent // E.group
        grouped = tl.reshape(values, (TILE.rows * GROUPS, E.group))
        codes, scales = quantise(grouped, SCALE_FLOOR, cache.dtype.element_ty)
        values, scales = tl.reshape(codes, values.shape), tl.reshape(scales, (TILE.rows, GROUPS))
        store_rows(_scale_pointers(cache, entries, E), real, scales, E.groups)
    store_rows(cache + entries * E.size, real, values, C.latent_rank)

    turns += rows[:, None] * C.rope_dim
    key = load_rotated(
        latents + C.latent_rank, real, turns, C.rope_dim, C.interleaved, C.rope_dim, E.padded_rope
    )
    store_rows(_rope_pointers(cache, entries, E), real, key, C.rope_dim)


@helper
def locate_entries(table: tl.tensor, history: tl.tensor, real: tl.tensor, E: tl.constexpr) -> tl.tensor:
    pages, places = locate(table, history, real, E.page_tokens)
    return pages * E.page_tokens + places


@helper
def load_groups(
    cache: tl.tensor, entries: tl.tensor, real: tl.tensor, C: tl.constexpr, E: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The entries' latents as they are stored, and their scales if packed. What is not `real` is zero.

    They come in groups of columns: a thread then follows few entries, whose addresses fit its registers.
    """
    GROUPS: tl.constexpr = E.groups
    values: tl.tuple = ()
    scales: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        first = cache + entries * E.size + group * E.group
        values += (load_rows(first, real, C.latent_rank - group * E.group, E.group),)
        if E.packed:
            scales += (tl.load(_scale_pointers(cache, entries, E) + group, mask=real, other=0.0),)
    return values, scales


@helper
def unpack(values: tl.tuple, scales: tl.tuple, DTYPE: tl.constexpr, E: tl.constexpr) -> tl.tuple:
    if E.packed:
        latents: tl.tuple = ()
        for group in tl.static_range(len(values)):
            latents += (widen(values[group], DTYPE) * scales[group].to(DTYPE)[:, None],)
        values = latents
    return values


@helper
def load_rope_keys(
    cache: tl.tensor,
    entries: tl.tensor,
    real: tl.tensor,
    DTYPE: tl.constexpr,
    C: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    keys = load_rows(_rope_pointers(cache, entries, E), real, C.rope_dim, E.padded_rope)
    if keys.dtype != DTYPE:
        keys = keys.to(tl.float32).to(DTYPE)
    return keys


@kernel
def gather_latents(
    cache: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    count: int,
    C: tl.constexpr,
    E: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy entries out of their pages, as plain [count, latent_rank + rope_dim]."""
    GROUPS: tl.constexpr = E.groups
    lines = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    real = lines < count
    tables += tl.load(slots + lines, mask=real, other=0).to(tl.int64) * table_width
    history = tl.load(positions + lines, mask=real, other=0)
    entries = locate_entries(tables, history, real, E)
    out += lines.to(tl.int64) * (C.latent_rank + C.rope_dim)
    values, scales = load_groups(cache, entries, real, C, E)
    values = unpack(values, scales, tl.float32, E)
    for group in tl.static_range(GROUPS):
        store_rows(out + group * E.group, real, values[group], C.latent_rank - group * E.group)
    keys = load_rope_keys(cache, entries, real, out.dtype.element_ty, C, E)
    store_rows(out + C.latent_rank, real, keys, C.rope_dim)
