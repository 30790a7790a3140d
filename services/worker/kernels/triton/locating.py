"""Turns top-k indices into entries of the cache, once for all the layers that share them."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import ForwardBatch
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, kernel
from fourstroke.worker.kernels.triton.numerics import locate, paging

TOPK_TILE = Tile(columns=512)


@kernel
def locate_topk(
    topk_indices: tl.tensor,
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
    pages, places = locate(
        table, tl.load(topk_indices + row * TOP_K + ranks, mask=used, other=0), used, BLOCK_SIZE
    )
    tl.store(entries + row * TOP_K + ranks, pages * BLOCK_SIZE + places, mask=ranks < TOP_K)


class Locator:
    def __init__(self, device: Device, block_size: int) -> None:
        self.device = device
        self.block_size = block_size
        self._last: tuple[Tensor, ForwardBatch[Tensor], Tensor] | None = None

    def __call__(self, topk_indices: Tensor, rows: ForwardBatch[Tensor]) -> Tensor:
        """[rows, top_k] int32: each pick's page * block_size + place."""
        if self._last is None or self._last[0] is not topk_indices or self._last[1] is not rows:
            self._last = None  # the old entries make room for the new
            count, top_k = topk_indices.shape
            entries = self.device.empty(count, top_k, dtype=torch.int32)
            self.device.launch(
                locate_topk, (count, ceil_div(top_k, TOPK_TILE.columns)), TOPK_TILE,
                topk_indices, entries, *paging(rows), top_k, self.block_size, TOPK_TILE,
            )  # fmt: skip
            self._last = topk_indices, rows, entries
        return self._last[2]
