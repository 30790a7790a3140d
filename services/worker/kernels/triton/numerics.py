"""What several kernels share: loads, products, rotation, E4M3 and paging."""

import triton.language as tl
from torch import Tensor

from fourstroke.worker.config import formats
from fourstroke.worker.kernels.interface import ForwardBatch
from fourstroke.worker.kernels.triton.jit import helper

FP8_MAX = tl.constexpr(formats.FP8_MAX)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # a running maximum starts finite, because inf - inf is NaN


@helper
def load_rows(starts: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """[rows, PADDED] from a pointer for each row. Padding and rows that are not `real` are zero."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = real[:, None]
    if WIDTH < PADDED:
        mask = mask & (columns < WIDTH)
    return tl.load(starts[:, None] + columns, mask=mask, other=0.0)


@helper
def store_rows(starts: tl.tensor, real: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + columns, values, mask=real[:, None] & (columns < WIDTH))


@helper
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total`, which may be None, plus left @ right. Float32 is not cut to TF32."""
    if left.dtype == tl.float32:
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@helper
def oriented_product(
    tokens: tl.tensor, others: tl.tensor, total: tl.tensor, TOKENS_LEFT: tl.constexpr
) -> tl.tensor:
    """`total` plus the product of [tokens, depth] and [others, depth], as [tokens, others] or its transpose.

    A warpgroup multiplies 64 rows at once, so few tokens waste less on the right.
    """
    if TOKENS_LEFT:
        total = product(tokens, tl.trans(others), total)
    else:
        total = product(others, tl.trans(tokens), total)
    return total


@helper
def along(vector: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A vector with one value for each row of a matrix or, if not ROWS, for each column."""
    return vector[:, None] if ROWS else vector[None, :]


@helper
def rank_keys(scores: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, with both zeros alike."""
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@helper
def score_of(key: tl.tensor) -> tl.tensor:
    """The inverse of `rank_keys`."""
    bits = key.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits & 0x7FFFFFFF, ~bits).to(tl.float32, bitcast=True)


@helper
def partners(columns: tl.tensor, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """The other member of each column's rotary pair."""
    return columns ^ 1 if INTERLEAVED else (columns + ROPE // 2) % ROPE


@helper
def rotate(
    own: tl.tensor,
    partner: tl.tensor,
    cos_sin: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Float32 values with the first ROPE columns rotated. `cos_sin` points at a row's cosines, then sines."""
    pair = columns // 2 if INTERLEAVED else columns % (ROPE // 2)
    leads = columns % 2 == 0 if INTERLEAVED else columns < ROPE // 2
    rotates = real[:, None] & (columns < ROPE)
    cos_sin += pair + tl.full(own.shape, 0, tl.int32)
    cos, sin = (
        tl.load(cos_sin, mask=rotates, other=1.0),
        tl.load(cos_sin + ROPE // 2, mask=rotates, other=0.0),
    )
    return own * cos + tl.where(leads, -partner, partner) * sin


@helper
def load_rotated(
    starts: tl.tensor,
    real: tl.tensor,
    cos_sin: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """`load_rows`, then `rotate`."""
    columns = tl.arange(0, PADDED)[None, :]
    own = load_rows(starts, real, WIDTH, PADDED).to(tl.float32)
    others = starts[:, None] + partners(columns, ROPE, INTERLEAVED)
    partner = tl.load(others, mask=real[:, None] & (columns < ROPE), other=0.0).to(tl.float32)
    return rotate(own, partner, cos_sin, real, columns, ROPE, INTERLEAVED)


@helper
def quantise(values: tl.tensor, FLOOR: tl.constexpr, CODES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """E4M3 codes of float32 [groups, width], and a power-of-two scale for each group."""
    least = tl.maximum(tl.div_rn(tl.max(tl.abs(values), 1), FP8_MAX), FLOOR)
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    scaled = values * (0x7F000000 - exponent).to(tl.float32, bitcast=True)[:, None]
    codes = _encode(scaled) if CODES.is_int() else round_to_odd(scaled).to(CODES)
    return codes, exponent.to(tl.float32, bitcast=True)


@helper
def _encode(values: tl.tensor) -> tl.tensor:
    """Round to the nearest E4M3 value, ties to even, without the FP8 type. Nothing exceeds FP8_MAX."""
    size = tl.abs(values)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Floats near 2^14 are 2^-9 apart, as E4M3's subnormals are, so the addition does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@helper
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert floats, or E4M3 codes that are held as bytes."""
    if values.dtype == tl.uint8:
        # With its fields moved to float16's places a code reads 2^8 too small, subnormals included.
        bits = values.to(tl.uint16) << 7
        values = (bits + (bits & 0x4000)).to(tl.float16, bitcast=True) * 256.0
    return values.to(DTYPE)


@helper
def locate(
    table: tl.tensor, positions: tl.tensor, real: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The page (int64) and the place within it of each position of one request."""
    pages = tl.load(table + positions // BLOCK_SIZE, mask=real, other=0)
    return pages.to(tl.int64), positions % BLOCK_SIZE


@helper
def locate_rows(
    rows: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which of `rows` hold a token, and `locate` for the position of each."""
    own = tl.load(positions + rows, mask=rows < count, other=-1)
    real = own >= 0
    tables += tl.load(slots + rows, mask=real, other=0).to(tl.int64) * table_width
    pages, places = locate(tables, own, real, BLOCK_SIZE)
    return real, pages, places


@helper
def round_to_odd(values: tl.tensor) -> tl.tensor:
    """Cut float32 to float16's precision, and set the last bit if anything was lost.

    For sm89 Triton converts to E4M3 by way of float16. After this, rounding twice is like rounding once.
    """
    bits = values.to(tl.int32, bitcast=True)
    return ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)


def paging(rows: ForwardBatch[Tensor]) -> tuple[Tensor, Tensor, Tensor, int]:
    """The arguments with which a kernel finds a row's pages: positions, slots, tables, table_width."""
    return rows.positions, rows.slots, rows.block_tables, rows.block_tables.stride(0)
