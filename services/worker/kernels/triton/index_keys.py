"""The indexer's cache: its pages, and writing a key."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fourstroke.worker.config import formats
from fourstroke.worker.config.formats import Formats, round_up
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.kernels.triton.activations import load_sums
from fourstroke.worker.kernels.triton.jit import helper, padded
from fourstroke.worker.kernels.triton.numerics import partners, quantise, rotate, store_rows

SCALE_FLOOR = tl.constexpr(formats.INDEX_SCALE_FLOOR)


@dataclass(frozen=True)
class IndexPage:
    """A page holds all its keys and then, in FP8, all their scales, so that keys are 16-byte aligned."""

    tokens: int
    scales: int  # where they start, in elements of the cache
    size: int
    padded_heads: int
    padded_dim: int

    @classmethod
    def of(cls, config: IndexerConfig, formats: Formats) -> "IndexPage":
        keys = round_up(formats.block_size * config.dim, 16)
        size = round_up(keys + 4 * formats.block_size, 16) if formats.fp8_index else keys
        return cls(formats.block_size, keys, size, padded(config.heads), padded(config.dim, 32))


@dataclass(frozen=True)
class KeyLayout:
    config: IndexerConfig
    page: IndexPage


class IndexKeys(NamedTuple):
    """What one layer needs to write its keys."""

    norm: Tensor  # the layer norm's weight, then its bias
    layout: KeyLayout


@helper
def scale_pointers(cache: tl.tensor, pages: tl.tensor, places: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return cache.to(tl.pointer_type(tl.float32)) + pages * (PAGE.size // 4) + PAGE.scales // 4 + places


@helper
def write_index_keys(
    keys: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    real: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    P: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Normalise, rotate, quantise and write. Loads do not wait to learn which rows are `real`."""
    C: tl.constexpr = K.config
    PAGE: tl.constexpr = K.page
    columns, exists = tl.arange(0, PAGE.padded_dim)[None, :], rows < count
    inside, rotates = columns < C.dim, columns < C.rope_dim
    others = partners(columns, C.rope_dim, C.interleaved)
    own = load_sums(keys[:, None] + columns, exists[:, None] & inside, P)
    partner = load_sums(keys[:, None] + others, exists[:, None] & rotates, P)

    mean = tl.sum(own, 1)[:, None] / C.dim
    own = tl.where(inside, own - mean, 0.0)
    gain = tl.rsqrt(tl.sum(own * own, 1) / C.dim + C.norm_eps)[:, None]
    own = _affine(own * gain, norm + columns, inside, C.dim)
    partner = _affine((partner - mean) * gain, norm + others, rotates, C.dim)
    key = rotate(
        own, partner, cos_sin + rows[:, None] * C.rope_dim, exists, columns, C.rope_dim, C.interleaved
    )

    if cache.dtype.element_ty != tl.float32:
        key, scales = quantise(key, SCALE_FLOOR, cache.dtype.element_ty)
        tl.store(scale_pointers(cache, pages, places, PAGE), scales, mask=real)
    store_rows(cache + pages * PAGE.size + places * C.dim, real, key, C.dim)


@helper
def _affine(values: tl.tensor, norm: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return values * tl.load(norm, mask=mask, other=0.0) + tl.load(norm + DIM, mask=mask, other=0.0)
