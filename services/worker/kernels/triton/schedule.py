"""Which rows meet which expert. A pair is one row's visit to one expert, numbered row * slots + rank."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fourstroke.worker.kernels.triton.jit import follow, helper, kernel


class Schedule(NamedTuple):
    """Sorted, `pairs` lists each expert's pairs, and `tiles` cuts the lists.

    Rows that fit one tile need no sorting: `tiles` is None, and `pairs` holds each pair's expert, or -1.
    """

    tiles: Tensor | None  # [tiles, 3] int32: expert, first index into `pairs`, count; spare tiles count 0
    pairs: Tensor  # int32
    rows: int
    programs: int  # one for each tile or, unsorted, for each pair


@helper
def find_members(
    tiles: tl.tensor,
    pairs: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's expert, negative if it has nothing to do; which lanes are real; and their pairs, or 0."""
    lanes = tl.arange(0, ROWS)
    if tiles is None:
        expert, ranks = tl.load(pairs + index), tl.arange(0, PADDED_SLOTS)[None, :]
        inside = (lanes < rows)[:, None] & (ranks < SLOTS)
        chosen = tl.load(pairs + lanes[:, None] * SLOTS + ranks, mask=inside, other=-1)
        rank = tl.max(tl.where(chosen == expert, ranks, -1), 1)
        real = rank >= 0
        members = tl.where(real, lanes * SLOTS + rank, 0)
        # An expert's first pair works for all the others.
        expert = tl.where(tl.min(tl.where(real, members, 1 << 30)) == index, expert, -1)
    else:
        count = tl.load(tiles + 3 * index + 2)
        expert, real = tl.where(count > 0, tl.load(tiles + 3 * index), -1), lanes < count
        members = tl.load(pairs + tl.load(tiles + 3 * index + 1) + lanes, mask=real, other=0)
    return expert.to(tl.int64), real, members.to(tl.int64)


@kernel
def cut_tiles(
    counts: tl.tensor, tiles: tl.tensor, rows: int, TILE_ROWS: tl.constexpr, EXPERTS: tl.constexpr
) -> None:
    """Cut one expert's list into the tiles of a `Schedule`."""
    follow()
    expert = tl.program_id(0)
    others = tl.arange(0, EXPERTS)
    tiles += 3 * tl.sum(tl.cdiv(tl.load(counts + others, mask=others < expert, other=0), TILE_ROWS))
    count = tl.load(counts + expert)
    for start in range(0, tl.cdiv(count, TILE_ROWS), 32):
        numbers = start + tl.arange(0, 32)
        left = count - numbers * TILE_ROWS
        tl.store(tiles + 3 * numbers, expert, mask=left > 0)
        tl.store(tiles + 3 * numbers + 1, expert * rows + numbers * TILE_ROWS, mask=left > 0)
        tl.store(tiles + 3 * numbers + 2, tl.minimum(left, TILE_ROWS), mask=left > 0)
