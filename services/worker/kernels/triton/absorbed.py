"""Attention in the latent space (MQA): all heads of a row read the same entries, straight from the pages."""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import ForwardBatch
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, helper, kernel, padded
from fourstroke.worker.kernels.triton.latents import (
    LatentEntry,
    load_groups,
    load_rope_keys,
    locate_entries,
    unpack,
)
from fourstroke.worker.kernels.triton.merging import MOST_PARTS
from fourstroke.worker.kernels.triton.numerics import (
    LOG2_E,
    NO_SCORE,
    along,
    load_rotated,
    load_rows,
    paging,
    product,
    store_rows,
)


@helper
def _find_entries(
    entries: tl.tensor, table: tl.tensor, ranks: tl.tensor, end: tl.tensor, real: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """Ranks from `end` on get the first key, which exists: masking each load takes more registers."""
    ranks = tl.where(ranks < end, ranks, 0)
    return locate_entries(table, ranks, real, E) if entries is None else tl.load(entries + ranks).to(tl.int64)


@helper
def _as_operand(query: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """Transposed inside the loop, a query would stay in registers, and they would spill."""
    return query if LEFT else tl.trans(query)


@helper
def _score(query: tl.tensor, keys: tl.tensor, total: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return product(query, tl.trans(keys), total) if LEFT else product(keys, query, total)


@kernel
def absorbed_attention(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cos_sin: tl.tensor,
    entries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    first_row: int,
    ABSORBED_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    C: tl.constexpr,
    E: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Some heads of one row over one part of its keys, to out [rows, parts, heads, latent_rank]."""
    follow()
    LEFT: tl.constexpr = TILE.tokens_left  # the heads
    RIGHT: tl.constexpr = not TILE.tokens_left
    KEY_AXIS: tl.constexpr = 1 if LEFT else 0
    HEAD_TILES: tl.constexpr = (C.heads + TILE.columns - 1) // TILE.columns
    DTYPE: tl.constexpr = absorbed.dtype.element_ty
    # E4M3 becomes float16 in one instruction, and normalised latents are well within its range.
    LATENT: tl.constexpr = tl.float16 if E.packed and DTYPE.is_bf16() else DTYPE
    GROUPS: tl.constexpr = E.groups
    AHEAD: tl.constexpr = E.packed or TILE.ahead
    index = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    row = first_row + index
    heads = tl.program_id(0) % HEAD_TILES * TILE.columns + tl.arange(0, TILE.columns)
    real = heads < C.heads
    length = tl.load(positions + row) + 1
    if entries is not None:
        length = tl.minimum(length, TOP_K)
        entries += row * TOP_K
    share = tl.cdiv(length, tl.num_programs(1) * TILE.rows) * TILE.rows
    first = tl.program_id(1) * share
    end = tl.minimum(first + share, length)
    table = tables + tl.load(slots + row).to(tl.int64) * table_width

    absorbed += (row * C.heads + heads) * ABSORBED_STRIDE
    query: tl.tuple = ()
    mixed: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        values = load_rows(absorbed + group * E.group, real, C.latent_rank - group * E.group, E.group)
        query += (_as_operand(values.to(tl.float32).to(LATENT), LEFT),)
        mixed += (tl.full((TILE.columns, E.group) if LEFT else (E.group, TILE.columns), 0, tl.float32),)
    queries += row * QUERY_STRIDE + heads * (C.nope_dim + C.rope_dim) + C.nope_dim
    cos_sin += row * C.rope_dim
    rope_query = load_rotated(queries, real, cos_sin, C.rope_dim, C.interleaved, C.rope_dim, E.padded_rope)
    rope_query = _as_operand(rope_query.to(DTYPE), LEFT)

    lanes, every = tl.arange(0, TILE.rows), tl.full((TILE.rows,), 1, tl.int1)
    # Triton prefetches only what it multiplies as loaded, so packed latents run a tile ahead in registers.
    if AHEAD:
        found = _find_entries(entries, table, first + lanes, end, first + lanes < end, E)
        stored, scales = load_groups(cache, found, first + lanes < end, C, E)
        latent = unpack(stored, scales, LATENT, E)
    top = tl.full((TILE.columns,), NO_SCORE, tl.float32)
    mass = tl.full((TILE.columns,), 0, tl.float32)
    # Hoisted out of the loop, the addresses of all the products' operands would spill.
    for start in tl.range(first, end, TILE.rows, disable_licm=True):
        found = _find_entries(entries, table, start + lanes, end, every, E)
        if AHEAD:
            following = _find_entries(entries, table, start + TILE.rows + lanes, end, every, E)
            stored, scales = load_groups(cache, following, every, C, E)
        else:
            latent, _ = load_groups(cache, found, every, C, E)
        scores = _score(rope_query, load_rope_keys(cache, found, every, DTYPE, C, E), None, LEFT)
        for group in tl.static_range(GROUPS):
            scores = _score(query[group], latent[group], scores, LEFT)
        scores = tl.where(
            along(start + lanes < end, RIGHT), scores * (C.softmax_scale * LOG2_E), -float("inf")
        )
        new_top = tl.maximum(top, tl.max(scores, KEY_AXIS))
        shares, fade = tl.exp2(scores - along(new_top, LEFT)), tl.exp2(top - new_top)
        top, mass = new_top, mass * fade + tl.sum(shares, KEY_AXIS)
        updated: tl.tuple = ()
        for group in tl.static_range(GROUPS):
            if LEFT:
                updated += (product(shares.to(LATENT), latent[group], mixed[group] * fade[:, None]),)
            else:
                updated += (
                    product(tl.trans(latent[group]), shares.to(LATENT), mixed[group] * fade[None, :]),
                )
        mixed = updated
        if AHEAD:
            latent = unpack(stored, scales, LATENT, E)

    lines = (index * tl.num_programs(1) + tl.program_id(1)) * C.heads + heads
    gain = along(1.0 / tl.maximum(mass, 1e-30), LEFT)
    for group in tl.static_range(GROUPS):
        result = (mixed[group] * gain).to(DTYPE)
        starts = out + lines * C.latent_rank + group * E.group
        store_rows(starts, real, result if LEFT else tl.trans(result), C.latent_rank - group * E.group)
    tl.store(log_sums + lines, (top + tl.log2(mass)) / LOG2_E, mask=real)


class AbsorbedAttention:
    def __init__(self, device: Device, config: AttentionConfig, entry: LatentEntry) -> None:
        self.device = device
        self.config = config
        self.entry = entry
        tiles = device.tiles.absorbed_fp8 if entry.packed else device.tiles.absorbed
        tile = next(tile for most, tile in tiles if config.heads <= most)
        self.tile = replace(tile, columns=min(tile.columns, padded(config.heads)))

    def __call__(
        self,
        absorbed: Tensor,
        queries: Tensor,
        entries: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
        run: range,
    ) -> tuple[Tensor, Tensor]:
        """For the rows of `run`: mixed latents [rows, parts, heads, latent_rank], and their log-sum-exps.

        A part that sees nothing gives zeros and -inf, so results over disjoint keys can always be merged.
        """
        device, config, tile = self.device, self.config, self.tile
        top_k = 0 if entries is None else entries.shape[1]
        programs = len(run) * ceil_div(config.heads, tile.columns)
        key_tiles = ceil_div(top_k or rows.longest, tile.rows)
        parts = max(min(tile.waves * device.family.processors // programs, key_tiles, MOST_PARTS.value), 1)
        mixed = device.empty(len(run), parts, config.heads, config.latent_rank)
        log_sums = device.empty(len(run), parts, config.heads, dtype=torch.float32)
        device.launch(
            absorbed_attention, (programs, parts), tile,
            absorbed, queries, cos_sin, entries, cache, mixed, log_sums, *paging(rows), run.start,
            absorbed.stride(0) // config.heads, queries.stride(0), top_k, config, self.entry, tile,
        )  # fmt: skip
        return mixed, log_sums
