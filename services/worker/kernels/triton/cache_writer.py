"""One launch after a layer's down projections caches its latent and index key, and normalises its query."""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import ForwardBatch
from fourstroke.worker.kernels.triton.activations import Output, Parts, load_sums
from fourstroke.worker.kernels.triton.index_keys import IndexKeys, write_index_keys
from fourstroke.worker.kernels.triton.jit import ceil_div, follow, kernel
from fourstroke.worker.kernels.triton.latents import Latents, write_latents
from fourstroke.worker.kernels.triton.norm import TritonNorm, load_gains, normalise, store_output
from fourstroke.worker.kernels.triton.numerics import locate_rows, paging

LATENT, QUERY, INDEX_KEY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # a program's job
NO_OUTPUT = None, None, None, 0, 0


@dataclass(frozen=True)
class _Query:
    rank: int = 0
    padded_rank: int = 0
    eps: float = 0.0


@kernel
def write_caches(
    down: tl.tensor,
    keys: tl.tensor,
    cos_sin: tl.tensor,
    latent_norm: tl.tensor,
    latent_cache: tl.tensor,
    key_norm: tl.tensor,
    key_cache: tl.tensor,
    query_norm: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    scale_stride: int,
    count: int,
    GROUP: tl.constexpr,
    DOWN: tl.constexpr,
    KEYS: tl.constexpr,
    Q: tl.constexpr,
    L: tl.constexpr,
    K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One job for some rows of `down`, [query latent | latent], or of `keys`."""
    follow()
    job = tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    if job == QUERY:
        if out is not None:
            columns, exists = tl.arange(0, Q.padded_rank)[None, :], rows < count
            starts = down + rows[:, None] * DOWN.row_stride + columns
            values = load_sums(starts, exists[:, None] & (columns < Q.rank), DOWN)
            values = normalise(values, load_gains(query_norm, Q.rank, Q.padded_rank), Q.rank, Q.eps)
            store_output(values, out, codes, scales, scale_stride, rows, exists, Q.rank, GROUP)
    else:
        real, pages, places = locate_rows(rows, count, positions, slots, tables, table_width, BLOCK_SIZE)
        if latent_cache is not None and job == LATENT:
            latents, entries = down + rows * DOWN.row_stride + Q.rank, pages * BLOCK_SIZE + places
            write_latents(latents, latent_norm, cos_sin, latent_cache, rows, count, real, entries, DOWN, L)
        if key_cache is not None and job == INDEX_KEY:
            own_keys = keys + rows * KEYS.row_stride
            write_index_keys(
                own_keys, key_norm, cos_sin, key_cache, rows, count, real, pages, places, KEYS, K
            )


class TritonCacheWriter:
    def __init__(
        self,
        device: Device,
        block_size: int,
        latents: Latents | None = None,
        index_keys: IndexKeys | None = None,
        query_norm: TritonNorm | None = None,
    ) -> None:
        self.device = device
        self.block_size = block_size
        self.latents = latents
        self.index_keys = index_keys
        self.query_norm = norm = query_norm
        self.query = _Query(norm.width, norm.tile.columns, norm.eps) if norm else _Query()
        self.jobs = 1 + (INDEX_KEY if index_keys else QUERY if norm else LATENT).value

    def __call__(
        self,
        down: Tensor | None,
        keys: Tensor | None,
        cos_sin: Tensor,
        latent_cache: Tensor | None,
        key_cache: Tensor | None,
        rows: ForwardBatch[Tensor],
    ) -> Tensor | None:
        device, latents, index_keys, norm = self.device, self.latents, self.index_keys, self.query_norm
        count, tile = cos_sin.shape[0], device.tiles.cache_rows
        out, codes, scales, scale_stride, group = (
            Output.of(device, count, norm.width, norm.group) if norm else NO_OUTPUT
        )
        device.launch(
            write_caches, (ceil_div(count, tile.rows), self.jobs), tile,
            down, keys, cos_sin,
            latents and latents.norm, None if latent_cache is None else device.as_codes(latent_cache),
            index_keys and index_keys.norm, None if key_cache is None else device.as_codes(key_cache),
            norm and norm.weight, out, codes, scales, *paging(rows), scale_stride, count,
            group, None if down is None else Parts.of(down), None if keys is None else Parts.of(keys),
            self.query, latents and latents.layout, index_keys and index_keys.layout, self.block_size, tile,
        )  # fmt: skip
        return out

    def query_latents(self, down: Tensor) -> Tensor | None:
        return self.query_norm(down) if self.query_norm else None
