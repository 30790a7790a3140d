"""Merges attention over parts of a history, each of which counts by its share of the softmax."""

import triton.language as tl

from fourstroke.worker.config.families import Tile
from fourstroke.worker.kernels.triton.activations import store_quantised
from fourstroke.worker.kernels.triton.jit import follow, helper, kernel, prefetch
from fourstroke.worker.kernels.triton.numerics import NO_SCORE, product

MOST_PARTS = tl.constexpr(64)
MERGE_TILE = Tile(rows=8, columns=512)  # parts x values


@helper
def _weigh_parts(log_sums: tl.tensor, count: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For one head of one row: its parts' log-sum-exps, the largest of them, and their mass beside it."""
    numbers = tl.arange(0, MOST_PARTS)
    logs = tl.load(log_sums + numbers * HEADS, mask=numbers < count, other=-float("inf"))
    top = tl.maximum(tl.max(logs), NO_SCORE)
    return logs, top, tl.sum(tl.exp(logs - top))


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
    """Some values of one head of one row, from parts [rows, count, heads, width]."""
    follow()
    index, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    first_line = index * count * HEADS + head
    _, top, mass = _weigh_parts(part_log_sums + first_line, count, HEADS)

    columns = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    weighed = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    for start in range(0, count, TILE.rows):
        numbers = start + tl.arange(0, TILE.rows)[:, None]
        lines = first_line + numbers * HEADS
        shares = tl.exp(tl.load(part_log_sums + lines, mask=numbers < count, other=-float("inf")) - top)
        mask = (numbers < count) & (columns < WIDTH)[None, :]
        weighed += shares * tl.load(parts + lines * WIDTH + columns[None, :], mask=mask, other=0.0).to(
            tl.float32
        )
    line = (first_row + index) * HEADS + head
    tl.store(out + line * WIDTH + columns, tl.sum(weighed, 0) / tl.maximum(mass, 1e-30), mask=columns < WIDTH)
    tl.store(log_sums + line, top + tl.log(mass), mask=tl.program_id(1) == 0)


@kernel
def merge_values(
    parts: tl.tensor,
    part_log_sums: tl.tensor,
    up: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: int,
    first_row: int,
    count: int,
    GROUP: tl.constexpr,
    PREFETCH_BYTES: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For few rows: merge one head's latents, project them to some of its values, and quantise those.

    The parts are projected first, since one row would leave the tensor cores' other columns idle anyway.
    """
    index, head = (tl.program_id(0) // C.heads).to(tl.int64), tl.program_id(0) % C.heads
    outputs = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    wanted = outputs < C.value_dim
    up += (head * (C.nope_dim + C.value_dim) + C.nope_dim + tl.where(wanted, outputs, 0)) * C.latent_rank
    if PREFETCH_BYTES > 0 and index == 0:
        prefetch(up, PREFETCH_BYTES)
    follow()
    first_line = index * count * C.heads + head
    logs, top, mass = _weigh_parts(part_log_sums + first_line, count, C.heads)
    numbers, steps = tl.arange(0, MOST_PARTS)[:, None], tl.arange(0, TILE.rows)[None, :]
    parts += (first_line + numbers * C.heads) * C.latent_rank + steps
    by_part = tl.full((TILE.columns, MOST_PARTS), 0, tl.float32)
    for start in tl.range(0, C.latent_rank, TILE.rows, num_stages=TILE.stages):
        inside = start + steps < C.latent_rank
        latents = tl.load(parts + start, mask=inside & (numbers < count), other=0.0)
        by_part = product(
            tl.load(up[:, None] + start + steps, mask=inside, other=0.0), tl.trans(latents), by_part
        )
    values = tl.sum(by_part * tl.exp(logs - top)[None, :], 1) / tl.maximum(mass, 1e-30)

    line = (first_row + index) * C.heads + head
    values = values.to(out.dtype.element_ty)
    tl.store(out + line * C.value_dim + outputs, values, mask=wanted)
    tl.store(log_sums + line, top + tl.log(mass), mask=tl.program_id(1) == 0)
    if codes is not None:
        rows, first = (
            first_row + index + tl.arange(0, 1),
            head * C.value_dim + tl.program_id(1) * TILE.columns,
        )
        values = values.to(tl.float32)[None, :]
        store_quantised(
            values, codes, scales, scale_stride, rows, rows >= 0, first, C.heads * C.value_dim, GROUP
        )
