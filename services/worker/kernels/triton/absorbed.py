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
    load_code_pairs,
    load_groups,
    load_rope_keys,
    locate_entries,
    unpack,
    widen_member,
)
from fourstroke.worker.kernels.triton.merging import MOST_PARTS
from fourstroke.worker.kernels.triton.numerics import (
    LOG2_E,
    NO_SCORE,
    along,
    load_rotated,
    oriented_product,
    paging,
    product,
)

# Probabilities are multiplied by the keys' scales, and this keeps the products normal in float16.
SHARE_GAIN = tl.constexpr(256.0)


@helper
def _find_entries(
    entries: tl.tensor, table: tl.tensor, ranks: tl.tensor, end: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """Ranks from `end` on get the first key, which exists: masking each load takes more registers."""
    ranks = tl.where(ranks < end, ranks, 0)
    if entries is None:
        found = locate_entries(table, ranks, tl.full(ranks.shape, 1, tl.int1), E)
    else:
        found = tl.load(entries + ranks).to(tl.int64)
    return found


@helper
def _piece_columns(piece: tl.constexpr, WIDE: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    """A piece of the latent is a run of columns or, if it is read in pairs, a group's even or odd ones."""
    if PAIRS:
        columns = piece // 2 * 2 * WIDE + piece % 2 + 2 * tl.arange(0, WIDE)
    else:
        columns = piece * WIDE + tl.arange(0, WIDE)
    return columns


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
    PAIRS: tl.constexpr = E.packed and TILE.span == 1 and C.latent_rank % 2 == 0
    AHEAD: tl.constexpr = E.packed and TILE.span == 2
    WHOLE: tl.constexpr = not E.packed and TILE.span == 3
    PIECES: tl.constexpr = 1 if WHOLE else 2 * E.groups if PAIRS else E.groups
    WIDE: tl.constexpr = E.padded_latent if WHOLE else E.group // 2 if PAIRS else E.group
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

    absorbed += (row * C.heads + heads[:, None]) * ABSORBED_STRIDE
    query: tl.tuple = ()
    mixed: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        columns = _piece_columns(piece, WIDE, PAIRS)[None, :]
        loaded = tl.load(absorbed + columns, mask=real[:, None] & (columns < C.latent_rank), other=0.0)
        query += (loaded.to(tl.float32).to(LATENT),)
        mixed += (tl.full((TILE.columns, WIDE) if LEFT else (WIDE, TILE.columns), 0, tl.float32),)
    queries += row * QUERY_STRIDE + heads * (C.nope_dim + C.rope_dim) + C.nope_dim
    cos_sin += row * C.rope_dim
    rope_query = load_rotated(queries, real, cos_sin, C.rope_dim, C.interleaved, C.rope_dim, E.padded_rope)
    rope_query = rope_query.to(DTYPE)

    lanes, every = tl.arange(0, TILE.rows), tl.full((TILE.rows,), 1, tl.int1)
    if AHEAD:
        found = (
            _find_entries(entries, table, first + lanes, end, E)
            if entries is not None
            else locate_entries(
                table, tl.where(first + lanes < end, first + lanes, 0), first + lanes < end, E
            )
        )
        stored, scales = load_groups(cache, found, first + lanes < end, C, E)
        latent = unpack(stored, scales, LATENT, E)
    top = tl.full((TILE.columns,), NO_SCORE, tl.float32)
    mass = tl.full((TILE.columns, TILE.rows) if LEFT else (TILE.rows, TILE.columns), 0, tl.float32)
    # Hoisted out of the loop, the addresses of all the products' operands would spill.
    for start in tl.range(
        first, end, TILE.rows, num_stages=None if AHEAD else TILE.stages, disable_licm=TILE.slices == 1
    ):
        found = _find_entries(entries, table, start + lanes, end, E)
        if AHEAD:
            following = _find_entries(entries, table, start + TILE.rows + lanes, end, E)
            stored, scales = load_groups(cache, following, every, C, E)
        elif PAIRS:
            words, scales = load_code_pairs(cache, found, C, E)
        elif WHOLE:
            latent = (tl.load(cache + found[:, None] * E.size + tl.arange(0, WIDE)[None, :]),)
        else:
            latent, scales = load_groups(cache, found, every, C, E)
            latent = unpack(latent, scales, LATENT, E)
        scores = oriented_product(rope_query, load_rope_keys(cache, found, every, DTYPE, C, E), None, LEFT)
        if PAIRS:
            for group in tl.static_range(PIECES // 2):
                part = oriented_product(
                    query[2 * group], widen_member(words[group], 0, LATENT, cache), None, LEFT
                )
                part = oriented_product(
                    query[2 * group + 1], widen_member(words[group], 1, LATENT, cache), part, LEFT
                )
                scores += part * along(scales[group], RIGHT)
        else:
            for piece in tl.static_range(PIECES):
                scores = oriented_product(query[piece], latent[piece], scores, LEFT)
        scores = tl.where(
            along(start + lanes < end, RIGHT), scores * (C.softmax_scale * LOG2_E), -float("inf")
        )
        new_top = tl.maximum(top, tl.max(scores, KEY_AXIS))
        shares, fade = tl.exp2(scores - along(new_top, LEFT)), along(tl.exp2(top - new_top), LEFT)
        top, mass = new_top, mass * fade + shares
        updated: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            if PAIRS:
                weights = (shares * along(scales[piece // 2] * SHARE_GAIN, RIGHT)).to(LATENT)
                if LEFT:
                    values = widen_member(words[piece // 2], piece % 2, LATENT, cache)
                    updated += (product(weights, values, mixed[piece] * fade),)
                else:
                    values = widen_member(tl.trans(words[piece // 2]), piece % 2, LATENT, cache)
                    updated += (product(values, weights, mixed[piece] * fade),)
            elif LEFT:
                updated += (product(shares.to(LATENT), latent[piece], mixed[piece] * fade),)
            else:
                updated += (product(tl.trans(latent[piece]), shares.to(LATENT), mixed[piece] * fade),)
        mixed = updated
        if AHEAD:
            latent = unpack(stored, scales, LATENT, E)

    lines = (index * tl.num_programs(1) + tl.program_id(1)) * C.heads + heads
    total = tl.sum(mass, KEY_AXIS)
    gain = along(1.0 / (tl.maximum(total, 1e-30) * (SHARE_GAIN if PAIRS else 1.0)), LEFT)
    for piece in tl.static_range(PIECES):
        places = _piece_columns(piece, WIDE, PAIRS)
        targets = out + along(lines * C.latent_rank, LEFT) + along(places, RIGHT)
        tl.store(targets, mixed[piece] * gain, mask=along(real, LEFT) & along(places < C.latent_rank, RIGHT))
    tl.store(log_sums + lines, (top + tl.log2(total)) / LOG2_E, mask=real)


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
