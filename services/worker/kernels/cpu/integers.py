"""Products of 16-bit integers, for processors that multiply them faster than floats.

An operand is scaled by its Euclidean length, so a sum cannot exceed the product of two lengths, which 32 bits
hold. Sums are exact, and rounding an operand costs about an eighth of what rounding it to BF16 would.
"""

import numpy as np

from fourstroke.worker.kernels.cpu import arithmetic, simd
from fourstroke.worker.kernels.cpu.arithmetic import ROUNDER, SIGN
from fourstroke.worker.kernels.cpu.simd import LANES, Floats, Pointer, Words, as_floats, as_words, load, store
from fourstroke.worker.kernels.cpu.target import routine

STRETCH = 512  # values of a matrix's depth under one scale
# A stretch's words, then a cache line for its unit. As a constant, it spares tiles a register for each row.
STRETCH_WORDS = STRETCH // 2 + LANES
LENGTH = 32_400  # twice its square is under 2^31, with room for what rounding adds
_LEAST_SQUARES = 1e-34  # more than the squares that underflow add up to
_EXPONENT_BITS = 0x00030003  # of the first two words of a key


@routine
def pair_up(even: Floats, odd: Floats) -> Words:
    """The nearest integers, the even-numbered one in the low half."""
    return as_words(even + ROUNDER) & 0xFFFF | as_words(odd + ROUNDER) << 16


@routine
def unit_for(source: Pointer, count: int) -> np.float32:
    """What an integer's 1 stands for, if the values are to be LENGTH long."""
    first = second = simd.splat(0.0)
    for at in range(0, count, 2 * LANES):
        x, y = load(source + at, count - at), load(source + at + LANES, count - at - LANES)
        first, second = simd.fma(x, x, first), simd.fma(y, y, second)
    return np.float32(np.sqrt(simd.lane_sum(first + second) + _LEAST_SQUARES) / LENGTH)


@routine
def put(source: Pointer, count: int, unit: np.float32, target: Pointer, room: int) -> None:
    """Write `count` floats as pairs of integers into `room` words."""
    gain = 1 / unit
    for word in range(0, room, LANES):
        even, odd = arithmetic.load_alternating(source + 2 * word, count - 2 * word)
        store(target + word, pair_up(even * gain, odd * gain), room - word)


@routine
def put_stretches(source: Pointer, count: int, target: Pointer, rows: int) -> None:
    """Write one row of [stretches, rows, STRETCH_WORDS]."""
    for at in range(0, count, STRETCH):
        size, own = min(STRETCH, count - at), target + at // STRETCH * rows * STRETCH_WORDS
        unit = as_floats(own)[STRETCH // 2] = unit_for(source + at, size)
        put(source + at, size, unit, own, (size + 1) // 2)


@routine
def put_key(source: Pointer, count: int, target: Pointer, room: int) -> None:
    """Its unit is a power of two, whose exponent lies in the two lowest bits of the first four integers.

    If a value is not finite, the unit is infinite.
    """
    exponent = min((as_words(unit_for(source, count)) & SIGN - 1) + 0x7FFFFF >> 23, 0xFF)
    unit = as_floats(exponent << 23)
    put(source, count, unit, target, room)
    target[0] = target[1] = 0
    for at, shift in enumerate((0, 4, 2, 6)):
        bits, value = exponent >> shift & 3, source[at] / unit if at < count else 0
        nearest = 4 * as_words((value - bits) / 4 + ROUNDER) + bits
        target[at // 2] |= (nearest & 0xFFFF) << at % 2 * 16


@routine
def unit_of_key(key: Pointer) -> np.float32:
    spread = key[0] & _EXPONENT_BITS | (key[1] & _EXPONENT_BITS) << 2
    unit: np.float32 = as_floats((spread & 0xF | spread >> 16 << 4) << 23)
    return unit


@routine
def load_sums(sums: Pointer) -> Floats:
    """Sixteen that a tile has written."""
    return simd.from_integers(load(as_words(sums), LANES))
