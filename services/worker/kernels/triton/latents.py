"""The latent cache, plain or packed as FP8: writing an entry, and reading entries back."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fourstroke.worker.config import formats
from fourstroke.worker.config.formats import FP8_GROUP, Formats, PackedLatent
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.kernels.triton.activations import load_sums
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, helper, kernel, padded
from fourstroke.worker.kernels.triton.norm import load_gains, normalise
from fourstroke.worker.kernels.triton.numerics import (
    load_rows,
    locate,
    partners,
    quantise,
    rotate,
    store_rows,
    widen,
)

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


@dataclass(frozen=True)
class LatentLayout:
    config: AttentionConfig
    entry: LatentEntry
    eps: float


class Latents(NamedTuple):
    """What one layer needs to write its latents."""

    norm: Tensor
    layout: LatentLayout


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


@helper
def write_latents(
    latents: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    real: tl.tensor,
    entries: tl.tensor,
    P: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Normalise, rotate, quantise and write. Loads do not wait to learn which rows are `real`."""
    C: tl.constexpr = L.config
    E: tl.constexpr = L.entry
    exists, latents = rows < count, latents[:, None]
    columns, rope_columns = tl.arange(0, E.padded_latent)[None, :], tl.arange(0, E.padded_rope)[None, :]
    values = load_sums(latents + columns, exists[:, None] & (columns < C.latent_rank), P)
    latents += C.latent_rank
    rotates = exists[:, None] & (rope_columns < C.rope_dim)
    own = load_sums(latents + rope_columns, rotates, P)
    partner = load_sums(latents + partners(rope_columns, C.rope_dim, C.interleaved), rotates, P)
    cos_sin += rows[:, None] * C.rope_dim
    key = rotate(own, partner, cos_sin, exists, rope_columns, C.rope_dim, C.interleaved)

    values = normalise(values, load_gains(norm, C.latent_rank, E.padded_latent), C.latent_rank, L.eps)
    if E.packed:
        ROWS: tl.constexpr = rows.shape[0]
        GROUPS: tl.constexpr = E.padded_latent // E.group
        codes, scales = quantise(
            tl.reshape(values, (ROWS * GROUPS, E.group)), SCALE_FLOOR, cache.dtype.element_ty
        )
        values, scales = tl.reshape(codes, values.shape), tl.reshape(scales, (ROWS, GROUPS))
        store_rows(_scale_pointers(cache, entries, E), real, scales, E.groups)
    store_rows(cache + entries * E.size, real, values, C.latent_rank)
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
    follow()
    GROUPS: tl.constexpr = E.groups
    lines = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    real = lines < count
    tables += tl.load(slots + lines, mask=real, other=0).to(tl.int64) * table_width
    history = tl.load(positions + lines, mask=real, other=-1)
    cached = history >= 0  # padding gives zeros
    entries = locate_entries(tables, history, cached, E)
    out += lines.to(tl.int64) * (C.latent_rank + C.rope_dim)
    values, scales = load_groups(cache, entries, cached, C, E)
    values = unpack(values, scales, tl.float32, E)
    for group in tl.static_range(GROUPS):
        store_rows(out + group * E.group, real, values[group], C.latent_rank - group * E.group)
    keys = load_rope_keys(cache, entries, cached, out.dtype.element_ty, C, E)
    store_rows(out + C.latent_rank, real, keys, C.rope_dim)
