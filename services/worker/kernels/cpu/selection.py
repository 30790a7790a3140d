"""Exact selection by radix: where to cut a list of words so that enough lies at or above the cut."""

import numpy as np

from fourstroke.worker.kernels.cpu import simd
from fourstroke.worker.kernels.cpu.simd import Pointer, as_floats
from fourstroke.worker.kernels.cpu.target import routine

DIGITS = 1 << 11
MASS_UNIT = 2.0**40  # masses are summed as integers, so that their order cannot matter


@routine
def mass_of(word: np.uint32) -> np.int64:
    """The word is a float32 from 0 to 1."""
    return np.int64(as_floats(word) * MASS_UNIT)


@routine
def find_cut(words: Pointer, count: int, wanted: int, by_mass: bool, spare: Pointer) -> tuple[int, int]:
    """The highest cut with `wanted` words, or that much mass, at or above it; and how much ties must give.

    `spare` has room for `count` words.
    """
    histogram = simd.stack(np.int64, DIGITS)
    cut = 0
    for shift in (21, 10, 0):  # the last digit overlaps the second by one bit, which does no harm
        for digit in range(DIGITS):
            histogram[digit] = 0
        for index in range(count):
            histogram[words[index] >> shift & DIGITS - 1] += mass_of(words[index]) if by_mass else 1
        digit = DIGITS - 1
        while digit and histogram[digit] < wanted:
            wanted -= histogram[digit]
            digit -= 1
        cut |= digit << shift

        kept = 0
        for index in range(count):
            word = spare[kept] = words[index]
            kept += (word >> shift & DIGITS - 1) == digit
        words, count = spare, kept
    return cut, wanted
