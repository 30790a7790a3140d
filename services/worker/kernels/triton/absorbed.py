"""Attention in the latent space (MQA): all heads of a row read the same entries, straight from the pages."""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.kernels.interface import Rows
from fourstroke.worker.kernels.triton.device import Device, ceil_div, helper, kernel, padded
from fourstroke.worker.kernels.triton.families import Tile
from fourstroke.worker.kernels.triton.latents import (
    LatentEntry,
    load_groups,
    load_rope_keys,
    locate_entries,
    unpack,
)
from fourstroke.worker.kernels.triton.numerics import (
    LOG2_E,
    NO_SCORE,
    load_rotated,
    load_rows,
    paging,
    product,
    store_rows,
)
from fourstroke.worker.models.config import AttentionConfig

MOST_PARTS = tl.constexpr(64)
MERGE_TILE = Tile(rows=8, columns=512)  # parts x latent values


@helper
def _find_entries(
    picks: tl.tensor, table: tl.tensor, ranks: tl.tensor, end: tl.tensor, real: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """Ranks from `end` on get position 0, which exists: that takes fewer registers than masking each load."""
    if picks is None:
        history = tl.where(ranks < end, ranks, 0)
    else:
        history = tl.load(picks + ranks, mask=ranks < end, other=0)
    return locate_entries(table, history, real, E)


@kernel
def absorbed_attention(
    absorbed: tl.tensor,
    queries: tl.tensor,
    turns: tl.tensor,
    picks: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    first_row: int,
    first_out_row: int,
    QUERY_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    C: tl.constexpr,
    E: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Some heads of one row over one part of its keys, to out [rows, parts, heads, latent_rank].

    Keys are the left operand and heads the right, so a rank with few heads still fills the tensor cores.
    """
    HEAD_TILES: tl.constexpr = (C.heads + TILE.columns - 1) // TILE.columns
    GROUPS: tl.constexpr = E.groups
    DTYPE: tl.constexpr = absorbed.dtype.element_ty
    # E4M3 becomes float16 in one instruction, and normalised latents are well within its range.
    LATENT: tl.constexpr = tl.float16 if E.packed and DTYPE.is_bf16() else DTYPE
    index = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    row = first_row + index
    heads = tl.program_id(0) % HEAD_TILES * TILE.columns + tl.arange(0, TILE.columns)
    real = heads < C.heads
    length = tl.load(positions + row) + 1
    if picks is not None:
        length = tl.minimum(length, TOP_K)
        picks += row * TOP_K
    share = tl.cdiv(length, tl.num_programs(1) * TILE.rows) * TILE.rows
    first = tl.program_id(1) * share
    end = tl.minimum(first + share, length)
    table = tables + tl.load(slots + row).to(tl.int64) * table_width

    absorbed += (row * C.heads + heads) * C.latent_rank
    query: tl.tuple = ()
    mixed: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        values = load_rows(absorbed + group * E.group, real, C.latent_rank - group * E.group, E.group)
        query += (tl.trans(values.to(tl.float32).to(LATENT)),)
        mixed += (tl.full((E.group, TILE.columns), 0, tl.float32),)
    queries += row * QUERY_STRIDE + heads * (C.nope_dim + C.rope_dim) + C.nope_dim
    turns += row * C.rope_dim
    rope_query = load_rotated(queries, real, turns, C.rope_dim, C.interleaved, C.rope_dim, E.padded_rope).to(
        DTYPE
    )

    lanes, every = tl.arange(0, TILE.rows), tl.full((TILE.rows,), 1, tl.int1)
    # Triton prefetches only what it multiplies as loaded. Otherwise this runs a tile ahead in registers.
    AHEAD: tl.constexpr = E.packed or TILE.stages == 1
    if AHEAD:
        entries = _find_entries(picks, table, first + lanes, end, first + lanes < end, E)
        stored, scales = load_groups(cache, entries, first + lanes < end, C, E)
        latent = unpack(stored, scales, LATENT, E)
    top = tl.full((TILE.columns,), NO_SCORE, tl.float32)
    mass = tl.full((TILE.columns,), 0, tl.float32)
    # Hoisted out of the loop, the addresses of all the products' operands would spill.
    for start in tl.range(first, end, TILE.rows, disable_licm=True):
        entries = _find_entries(picks, table, start + lanes, end, every, E)
        if AHEAD:
            following = _find_entries(picks, table, start + TILE.rows + lanes, end, every, E)
            stored, scales = load_groups(cache, following, every, C, E)
        else:
            latent, _ = load_groups(cache, entries, every, C, E)
        scores = product(load_rope_keys(cache, entries, every, DTYPE, C, E), tl.trans(rope_query), None)
        for group in tl.static_range(GROUPS):
            scores = product(latent[group], query[group], scores)
        scores = tl.where((start + lanes < end)[:, None], scores * (C.softmax_scale * LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        shares, fade = tl.exp2(scores - new_top[None, :]), tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(shares, 0)
        updated: tl.tuple = ()
        for group in tl.static_range(GROUPS):
            updated += (product(tl.trans(latent[group]), shares.to(LATENT), mixed[group] * fade[None, :]),)
        top, mixed = new_top, updated
        if AHEAD:
            latent = unpack(stored, scales, LATENT, E)

    lines = ((first_out_row + index) * tl.num_programs(1) + tl.program_id(1)) * C.heads + heads
    gain = (1.0 / tl.maximum(mass, 1e-30))[None, :]
    for group in tl.static_range(GROUPS):
        result = tl.trans((mixed[group] * gain).to(out.dtype.element_ty))
        store_rows(
            out + lines * C.latent_rank + group * E.group, real, result, C.latent_rank - group * E.group
        )
    tl.store(log_sums + lines, (top + tl.log2(mass)) / LOG2_E, mask=real)


@kernel
def merge_attention(
    parts: tl.tensor,
    part_log_sums: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    first_row: int,
    count: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Weigh each part of one head by its share of the softmax."""
    index, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    first_line = index * count * HEADS + head
    every = tl.arange(0, MOST_PARTS)
    logs = tl.load(part_log_sums + first_line + every * HEADS, mask=every < count, other=-float("inf"))
    top = tl.maximum(tl.max(logs), NO_SCORE)
    mass = tl.sum(tl.exp(logs - top))

    columns = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    weighed = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    for start in range(0, count, TILE.rows):
        numbers = start + tl.arange(0, TILE.rows)[:, None]
        lines = first_line + numbers * HEADS
        shares = tl.exp(tl.load(part_log_sums + lines, mask=numbers < count, other=-float("inf")) - top)
        mask = (numbers < count) & (columns < WIDTH)[None, :]
        weighed += shares * tl.load(parts + lines * WIDTH + columns[None, :], mask=mask, other=0.0)
    line = (first_row + index) * HEADS + head
    tl.store(out + line * WIDTH + columns, tl.sum(weighed, 0) / tl.maximum(mass, 1e-30), mask=columns < WIDTH)
    tl.store(log_sums + line, top + tl.log(mass), mask=tl.program_id(1) == 0)


class AbsorbedAttention:
    def __init__(self, device: Device, config: AttentionConfig, entry: LatentEntry) -> None:
        self.device = device
        self.config = config
        self.entry = entry
        tile = device.tiles.absorbed_fp8 if entry.packed else device.tiles.absorbed
        self.tile = replace(tile, columns=min(tile.columns, padded(config.heads)))

    def __call__(
        self,
        absorbed: Tensor,
        queries: Tensor,
        picks: Tensor | None,
        turns: Tensor,
        cache: Tensor,
        rows: Rows[Tensor],
        run: range,
    ) -> tuple[Tensor, Tensor]:
        """Mixed latents [rows, heads, latent_rank] and log-sum-exps [rows, heads], written only within `run`.

        A row that sees nothing gives zeros and -inf, so results over disjoint keys can always be merged.
        """
        device, config, tile = self.device, self.config, self.tile
        heads, width, top_k = config.heads, config.latent_rank, 0 if picks is None else picks.shape[1]
        programs = len(run) * ceil_div(heads, tile.columns)
        key_tiles = ceil_div(top_k or rows.longest, tile.rows)
        parts = max(min(device.family.processors // programs, key_tiles, MOST_PARTS.value), 1)
        whole = torch.empty_like(absorbed), device.empty(len(absorbed), heads, dtype=torch.float32)
        results, first_out_row = whole, run.start
        if parts > 1:
            shape = len(run), parts, heads
            results = (
                device.empty(*shape, width, dtype=torch.float32),
                device.empty(*shape, dtype=torch.float32),
            )
            first_out_row = 0
        arrays = absorbed, queries, turns, picks, cache, *results, *paging(rows)
        constants = queries.stride(0), top_k, config, self.entry, tile
        device.launch(
            absorbed_attention, (programs, parts), tile, *arrays, run.start, first_out_row, *constants
        )
        if parts > 1:
            grid = len(run) * heads, ceil_div(width, MERGE_TILE.columns)
            device.launch(
                merge_attention,
                grid,
                MERGE_TILE,
                *results,
                *whole,
                run.start,
                parts,
                heads,
                width,
                MERGE_TILE,
            )
        return whole
