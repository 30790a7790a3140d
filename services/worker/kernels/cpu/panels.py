"""How weights lie in memory. Decoding is bound by reading them, so BF16 ones take 12 bits, without loss.

A panel is PANEL output columns as [steps, PANEL] words; a step is one float32 or one BF16 pair of the depth.
A squeezed panel is [a floor for each column | three lines for each four steps | strays]. A column's floor is
15 powers of two under its largest weight, so an exponent above it takes 4 bits. The rare weight below it is
coded as the floor itself, and listed as a stray: its place and its bits. Too many leave a panel whole.
"""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.kernels.cpu import simd
from fourstroke.worker.kernels.cpu.arithmetic import HIGH_HALF, maximum
from fourstroke.worker.kernels.cpu.machine import Array, Machine
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, Words, as_floats, load, splat, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.tiles import (
    CODES,
    FOURTH_SHIFTS,
    PANEL,
    PREFETCH_WORDS,
    emit_expand,
    emit_fourth,
)

ADDRESS, STRAYS = range(2)  # the fields of a panel's entry
WHOLE = -1  # in place of a number of strays
WEIGHTS_PER_STRAY = 1024  # with more strays, correcting for them costs more than squeezing saves
PACKED_ROWS = 4096  # packed at a time, which bounds the copies made while loading
SIZE, SIGN, EXPONENT = 0x7FFF, 0x8000, 0x7F80  # of a BF16 value
SPAN = 15 << 7


def pack(machine: Machine, matrix: Tensor, dtype: torch.dtype, steps: int) -> Array:
    """An entry for each panel of `matrix`. The panels themselves live as long as `machine`."""
    entries = []
    for rows in matrix.split(PACKED_ROWS):
        padding = (0, steps * 4 // dtype.itemsize - rows.shape[1], 0, -len(rows) % PANEL)
        words = functional.pad(rows.to(dtype), padding).contiguous().view(torch.int32)
        whole = words.view(-1, PANEL, steps).transpose(1, 2).contiguous().numpy().view(np.uint32)
        room, listed = machine.room(whole.size), np.empty((len(whole), 2), np.int64)
        machine.keep(_lay(whole, dtype == torch.bfloat16 and steps % 4 == 0, room, listed))
        entries.append(listed)
    return np.concatenate(entries)


@kernel
def _lay(whole: Array, may_squeeze: bool, room: Array, entries: Array) -> int:
    """Returns the words of `room` that were used."""
    count, steps, _ = whole.shape
    used = 0
    for panel in range(count):
        source, target = start(whole) + panel * steps * PANEL, start(room) + used
        strays = _squeeze(source, steps, target) if may_squeeze and steps > 4 else WHOLE
        for at in range(0, steps * PANEL if strays == WHOLE else 0, LANES):
            store(target + at, load(source + at, LANES), LANES)
        entries[panel, ADDRESS], entries[panel, STRAYS] = simd.address_of(target), strays
        used += words_of(steps, strays)
    return used


@routine
def words_of(steps: int, strays: int) -> int:
    return steps * PANEL if strays == WHOLE else (1 + steps // 4 * 3) * PANEL - (-2 * strays // LANES) * LANES


@routine
def _squeeze(source: Pointer, steps: int, target: Pointer) -> int:
    """Returns the number of strays, or WHOLE."""
    strays, listed = 0, target + words_of(steps, 0)
    for half in (0, LANES):
        top = splat(SPAN)
        for step in range(steps):
            pairs = load(source + step * PANEL + half, LANES)
            top = maximum(top, maximum(pairs & EXPONENT, pairs >> 16 & EXPONENT))
        store(target + half, (top - SPAN) * 0x10001, LANES)
    for quad in range(steps // 4):
        for half in (0, LANES):
            first, floor = 4 * quad * PANEL + half, load(target + half, LANES) & SIZE
            line = source + first
            a, b = _code(line, floor), _code(line + PANEL, floor)
            c, d = _code(line + 2 * PANEL, floor), _code(line + 3 * PANEL, floor)
            rest, line = d ^ _fourth(a, b, c), target + (1 + 3 * quad) * PANEL + half
            store(line, a | (rest & 0x000F000F) << FOURTH_SHIFTS[0], LANES)
            store(line + PANEL, b | (rest & 0x00F000F0) << FOURTH_SHIFTS[1], LANES)
            store(
                line + 2 * PANEL,
                c | (rest & 0x07000700) << FOURTH_SHIFTS[2] | (rest & 0x80008000) >> 1,
                LANES,
            )
            for place in range(2 * first, 2 * (first + 4 * PANEL), 2 * PANEL):
                for stray in range(place, place + 2 * LANES if _has_stray(source + place // 2, floor) else 0):
                    bits = source[stray // 2] >> stray % 2 * 16 & (SIGN | SIZE)
                    if bits & SIZE < target[stray // 2 % PANEL] & SIZE:
                        if strays == 2 * steps * PANEL // WEIGHTS_PER_STRAY:
                            return WHOLE
                        listed[2 * strays], listed[2 * strays + 1] = stray, bits << 16
                        strays += 1
    return strays


@routine
def _code(line: Pointer, floor: Words) -> Words:
    pairs = load(line, LANES)
    even, odd = pairs & (SIGN | SIZE), pairs >> 16
    even = simd.if_less(even & SIZE, floor, splat(0), even - floor)
    return (even | simd.if_less(odd & SIZE, floor, splat(0), odd - floor) << 16) & CODES


@routine
def _has_stray(line: Pointer, floor: Words) -> bool:
    pairs = load(line, LANES)
    even, odd = pairs & SIZE, pairs >> 16 & SIZE
    below = simd.if_less(simd.if_less(even, odd, even, odd), floor, splat(1.0), splat(0.0))
    return bool(simd.lane_sum(below) > 0)


@simd.instruction
def _fourth(a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), emit_fourth


@simd.instruction
def _expand_quad(line: Any, floors: Any) -> Any:
    return types.UniTuple(floors, 4)(line, floors), lambda b, *given: cgutils.pack_array(
        b, emit_expand(b, *given)
    )


@routine
def expand(panel: Pointer, steps: int, target: Pointer) -> None:
    """Write a squeezed panel as a whole one, with floors where its strays belong."""
    for quad in range(steps // 4):
        for half in (0, LANES):
            line = panel + (1 + 3 * quad) * PANEL + half
            for ahead in range(PREFETCH_WORDS, PREFETCH_WORDS + 3 * PANEL, PANEL):
                simd.prefetch(line + ahead)
            pairs = _expand_quad(line, load(panel + half, LANES))
            first = target + 4 * quad * PANEL + half
            store(first, pairs[0], LANES)
            store(first + PANEL, pairs[1], LANES)
            store(first + 2 * PANEL, pairs[2], LANES)
            store(first + 3 * PANEL, pairs[3], LANES)


@routine
def _stray(panel: Pointer, steps: int, number: int) -> tuple[int, int, np.float32]:
    """Its depth, column and value."""
    listed = panel + words_of(steps, 0) + 2 * number
    place = int(listed[0])
    return place // (2 * PANEL) * 2 + place % 2, place // 2 % PANEL, as_floats(listed[1])


@routine
def add_strays(
    panel: Pointer, steps: int, strays: int, left: Pointer, stride: int, paired: bool, rows: int,
    sums: Pointer,
) -> None:  # fmt: skip
    """Correct a tile's sums for the weights that it took to be floors."""
    for number in range(strays):
        at, column, value = _stray(panel, steps, number)
        excess = value - as_floats(panel[column] & HIGH_HALF)
        for row in range(rows):
            sums[row * PANEL + column] += _value_at(left + row * stride, 1, at, paired) * excess


@routine
def _value_at(words: Pointer, pitch: int, at: int, paired: bool) -> np.float32:
    bits = words[at // 2 * pitch] >> at % 2 * 16 << 16 if paired else words[at * pitch]
    value: np.float32 = as_floats(bits)
    return value


@routine
def read_column(
    entry: Pointer, steps: int, plain: bool, column: int, spare: Pointer, depth: int, target: Pointer
) -> None:  # fmt: skip
    """`spare` has room for a whole panel."""
    panel = whole = simd.words_at(entry[ADDRESS])
    if entry[STRAYS] != WHOLE:
        whole = spare
        expand(panel, steps, whole)
    for at in range(depth):
        target[at] = _value_at(whole + column, PANEL, at, not plain)
    for number in range(entry[STRAYS]):
        at, own_column, value = _stray(panel, steps, number)
        if own_column == column:
            target[at] = value
