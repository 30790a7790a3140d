"""Elementary functions and number formats on vectors: exp, BF16 pairs, E4M3, rotation.

A "pair" is a 32-bit word of two BF16 values, the even-numbered one in its low half.
"""

import numpy as np

from fourstroke.worker.config.formats import FP8_MAX
from fourstroke.worker.kernels.cpu import simd
from fourstroke.worker.kernels.cpu.simd import (
    LANES,
    Floats,
    Pointer,
    Words,
    as_floats,
    as_words,
    load,
    splat,
    store,
)
from fourstroke.worker.kernels.cpu.target import routine

SIGN, HIGH_HALF = 0x80000000, 0xFFFF0000
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
FP8_GRID = 2.0**14  # float32 values just above it lie 2^-9 apart, like E4M3's subnormals
FP8_REBIAS = 127 - 7
INFINITY, NAN = 0x7F800000, 0x7FC00000
BF16_OVERFLOW = 0x7F7F8000  # from here on, a float32 rounds to infinity


@routine
def maximum(a: Floats, b: Floats) -> Floats:
    """Gives `a` if either is NaN."""
    return simd.if_less(a, b, b, a)


@routine
def exp(x: Floats) -> Floats:
    """Within 2e-7 of e^x. Zero below -80, which keeps subnormal numbers out of later products."""
    held = simd.if_less(splat(88.0), x, splat(88.0), maximum(x, splat(-81.0)))
    shifted = simd.fma(held, splat(1.4426950408889634), splat(ROUNDER))
    doublings = shifted - ROUNDER
    rest = simd.fma(doublings, splat(2.12194440e-4), simd.fma(doublings, splat(-0.693359375), held))  # ln 2
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = simd.fma(series, rest, splat(coefficient))
    return simd.if_less(x, splat(-80.0), splat(0.0), as_floats(as_words(series) + (as_words(shifted) << 23)))


@routine
def _nearest_bf16(x: Floats) -> Words:
    """Rounds to BF16, in the high half of each word; ties go to even."""
    bits = as_words(x)
    return bits + 0x7FFF + (bits >> 16 & 1)


@routine
def pair_up(even: Floats, odd: Floats) -> Words:
    return _nearest_bf16(even) >> 16 | _nearest_bf16(odd) & HIGH_HALF


@routine
def copy(source: Pointer, count: int, target: Pointer, room: int) -> None:
    """Copy `count` values, and fill the rest of `room` with zeros."""
    for at in range(0, room, LANES):
        store(target + at, load(source + at, count - at), room - at)


@routine
def overflows(source: Pointer, count: int) -> bool:
    """Whether any value is NaN or infinite, or would be as BF16."""
    largest = splat(0)
    for at in range(0, count, LANES):
        largest = maximum(largest, as_words(load(source + at, count - at)) & SIGN - 1)
    return bool(simd.lane_sum(simd.if_less(largest, splat(BF16_OVERFLOW), splat(0.0), splat(1.0))) > 0)


@routine
def fill(target: Pointer, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(target + at, splat(value), count - at)


@routine
def multiply(source: Pointer, factors: Pointer, count: int, target: Pointer) -> None:
    """`target` may be `source`."""
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at) * load(factors + at, count - at), count - at)


@routine
def load_alternating(source: Pointer, count: int) -> tuple[Floats, Floats]:
    """Loads up to 32 values, as the even-numbered ones and the odd-numbered ones."""
    halves: tuple[Floats, Floats] = simd.alternate_lanes(
        load(source, count), load(source + LANES, count - LANES)
    )
    return halves


@routine
def put_operand(source: Pointer, count: int, target: Pointer, room: int, paired: bool) -> None:
    """Write `count` floats as a product reads them, as pairs or as they are, into `room` words."""
    if not paired:
        copy(source, count, as_floats(target), room)
        return
    for word in range(0, room, LANES):
        even, odd = load_alternating(source + 2 * word, count - 2 * word)
        store(target + word, pair_up(even, odd), room - word)


@routine
def widen_pairs(source: Pointer, count: int, target: Pointer) -> None:
    bits = as_words(target)
    for word in range(count):
        bits[2 * word] = source[word] << 16
        bits[2 * word + 1] = source[word] & HIGH_HALF


@routine
def fp8_scale(source: Pointer, count: int, floor: float) -> np.float32:
    """The power of two that `formats` describes; or NaN, since the codes can only hold what is finite."""
    if overflows(source, count):
        return np.float32(np.nan)
    largest = splat(0.0)
    for at in range(0, count, LANES):
        largest = maximum(largest, as_floats(as_words(load(source + at, count - at)) & SIGN - 1))
    least = max(simd.lane_max(largest) / np.float32(FP8_MAX), np.float32(floor))
    scale: np.float32 = as_floats(as_words(least) + 0x7FFFFF & INFINITY)
    return scale


@routine
def fp8_codes(x: Floats) -> Words:
    """The nearest E4M3 code of values within its range; ties go to even."""
    size = as_words(x) & SIGN - 1
    normal = (size + 0x7FFFF + (size >> 20 & 1) >> 20) - (FP8_REBIAS << 3)
    subnormal = as_words(as_floats(size) + FP8_GRID) - as_words(FP8_GRID)
    return simd.if_less(as_floats(size), splat(2.0**-6), subnormal, normal) | as_words(x) >> 24 & 0x80


@routine
def fp8_values(codes: Words) -> Floats:
    size = codes & 0x7F
    subnormal = as_words(as_floats(size + as_words(FP8_GRID)) - FP8_GRID)
    normal = (size << 20) + (FP8_REBIAS << 23)
    return as_floats(simd.if_less(size, splat(8), subnormal, normal) | (codes & 0x80) << 24)


@routine
def rotate(source: Pointer, cos_sin: Pointer, pairs: int, interleaved: bool, target: Pointer) -> None:
    """`cos_sin` is one row's cosines and then its sines. `target` may be `source`."""
    step, gap = (2, 1) if interleaved else (1, pairs)
    for pair in range(pairs):
        first, second = source[pair * step], source[pair * step + gap]
        cos, sin = cos_sin[pair], cos_sin[pairs + pair]
        target[pair * step] = first * cos - second * sin
        target[pair * step + gap] = second * cos + first * sin


@routine
def rms_normalise(source: Pointer, weight: Pointer, count: int, eps: float, target: Pointer) -> None:
    squares = splat(0.0)
    for at in range(0, count, LANES):
        x = load(source + at, count - at)
        squares = simd.fma(x, x, squares)
    gain = 1 / np.sqrt(simd.lane_sum(squares) / count + eps)
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at) * gain * load(weight + at, count - at), count - at)
