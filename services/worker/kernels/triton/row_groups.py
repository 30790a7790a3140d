"""Groups a step's rows on the device. A graph has no spans, yet its prefills should share their keys."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fourstroke.worker.kernels.interface import ForwardBatch


class WholeTiles(NamedTuple):
    tiles: Tensor  # [tiles, 4] int32, last first: row, count (0 if unused), position, the row of position 0
    rest: ForwardBatch[Tensor]  # in which the tiles' rows are padding


def lone_and_grouped(rows: ForwardBatch[Tensor]) -> list[ForwardBatch[Tensor]]:
    """Two batches, in which the rows that have a neighbouring position, or those that don't, are padding."""
    if "lone and grouped" not in rows.memo:
        positions = rows.positions
        follows = (rows.slots == rows.slots.roll(1)) & (positions == positions.roll(1) + 1)
        grouped = follows | follows.roll(-1)
        rows.memo["lone and grouped"] = [
            replace(rows, positions=positions.masked_fill(left_out, -1)) for left_out in (grouped, ~grouped)
        ]
    batches: list[ForwardBatch[Tensor]] = rows.memo["lone and grouped"]
    return batches


def whole_tiles(rows: ForwardBatch[Tensor], tile_rows: int, fresh_within: int | None = None) -> WholeTiles:
    """Cut the rows into tiles, and use those that lie within one request.

    With `fresh_within`, the request must also begin in this step, and the tile end within that many tokens.
    """
    key = "whole tiles", tile_rows, fresh_within
    if key not in rows.memo:
        rows.memo[key] = _whole_tiles(rows, tile_rows, fresh_within)
    tiles: WholeTiles = rows.memo[key]
    return tiles


def _whole_tiles(rows: ForwardBatch[Tensor], tile_rows: int, fresh_within: int | None) -> WholeTiles:
    covered = len(rows.positions) // tile_rows * tile_rows
    positions, slots = (each[:covered].view(-1, tile_rows) for each in (rows.positions, rows.slots))
    first_rows = torch.arange(0, covered, tile_rows, dtype=torch.int32, device=positions.device)
    first, last, slot = positions[:, 0], positions[:, -1], slots[:, 0]
    used = (first >= 0) & (last - first == tile_rows - 1) & (slot == slots[:, -1])
    origins = first_rows - first
    if fresh_within is not None:
        at = origins.clamp(0, covered - 1)
        begins_here = (rows.positions.index_select(0, at) == 0) & (rows.slots.index_select(0, at) == slot)
        used &= (origins >= 0) & begins_here & (last < fresh_within)
    rest = rows.positions.clone()
    rest[:covered].view(-1, tile_rows).masked_fill_(used[:, None], -1)
    tiles = torch.stack([first_rows, used.int() * tile_rows, first, origins], dim=1).flip(0)
    return WholeTiles(tiles, replace(rows, positions=rest))
