"""Turns picked positions into entries of the cache, once for all the layers that share the picks."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import Rows
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, kernel
from fourstroke.worker.kernels.triton.numerics import locate, paging

PICKS_TILE = Tile(columns=512)


@kernel
def locate_picks(
    picks: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Ranks that a row does not use get entry 0."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    ranks = tl.program_id(1) * TILE.columns + tl.arange(0, TILE.columns)
    used = (ranks < TOP_K) & (ranks <= tl.load(positions + row))
    table = tables + tl.load(slots + row).to(tl.int64) * table_width
    pages, places = locate(table, tl.load(picks + row * TOP_K + ranks, mask=used, other=0), used, BLOCK_SIZE)
    tl.store(entries + row * TOP_K + ranks, pages * BLOCK_SIZE + places, mask=ranks < TOP_K)


class Locator:
    def __init__(self, device: Device, block_size: int) -> None:
        self.device = device
        self.block_size = block_size
        self._last: tuple[Tensor, Rows[Tensor], Tensor] | None = None

    def __call__(self, picks: Tensor, rows: Rows[Tensor]) -> Tensor:
        """[rows, top_k] int32: each pick's page * block_size + place."""
        if self._last is None or self._last[0] is not picks or self._last[1] is not rows:
            self._last = None  # the old entries make room for the new
            count, top_k = picks.shape
            entries = self.device.empty(count, top_k, dtype=torch.int32)
            self.device.launch(
                locate_picks, (count, ceil_div(top_k, PICKS_TILE.columns)), PICKS_TILE,
                picks, entries, *paging(rows), top_k, self.block_size, PICKS_TILE,
            )  # fmt: skip
            self._last = picks, rows, entries
        return self._last[2]
