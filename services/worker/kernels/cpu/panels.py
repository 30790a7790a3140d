"""How weights lie in memory. Decoding is bound by reading them, so BF16 ones take 12 bits, without loss.

A panel is PANEL output columns as [steps, PANEL] words; a step is one float32 or one BF16 pair of the depth.
A squeezed panel is [a header for each column | three lines for each four steps | strays]. A column's floor is
15 powers of two under its largest weight, so an exponent above it takes 4 bits. The rare weight below it is
coded as the floor itself, and listed as a stray: its place and its bits. Too many leave a panel whole.

A header is two BF16 values: the floor, and below it the rounder. Read as a float and added to the rounder,
a weight's code leaves that weight's integer in the low bits.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.kernels.cpu import arithmetic, integers, simd
from fourstroke.worker.kernels.cpu.arithmetic import HIGH_HALF, ROUNDER, maximum
from fourstroke.worker.kernels.cpu.machine import Array, Machine
from fourstroke.worker.kernels.cpu.simd import (
    LANES,
    Floats,
    Pointer,
    Words,
    as_floats,
    as_words,
    load,
    splat,
    start,
    store,
)
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.tiles import CODES, FOURTH_SHIFTS, PANEL, emit_fourth

ENTRY_FIELDS = 2  # of a panel
ADDRESS, STRAYS = range(ENTRY_FIELDS)
WHOLE = -1  # in place of a number of strays
WEIGHTS_PER_STRAY = 1024  # with more strays, correcting for them costs more than squeezing saves
PACKED_ROWS = 4096  # packed at a time, which bounds the copies made while loading
SIZE, SIGN, EXPONENT = 0x7FFF, 0x8000, 0x7F80  # of a BF16 value
SPAN = 15 << 7
LIFT = 0x3F80 - SPAN  # added to a column's codes, it puts the largest between 1 and 2
MANTISSA_BITS = 23  # of a float32


def pack(machine: Machine, matrix: Tensor, dtype: torch.dtype, steps: int, stay_whole: Array) -> Array:
    """An entry for each panel of `matrix`. The panels themselves live as long as `machine`."""
    entries, may_squeeze = [], ~stay_whole & (dtype == torch.bfloat16 and steps % 4 == 0 and steps > 4)
    for part, rows in enumerate(matrix.split(PACKED_ROWS)):
        padding = (0, steps * 4 // dtype.itemsize - rows.shape[1], 0, -len(rows) % PANEL)
        words = functional.pad(rows.to(dtype), padding).contiguous().view(torch.int32)
        whole = words.view(-1, PANEL, steps).transpose(1, 2).contiguous().numpy().view(np.uint32)
        room, listed = machine.room(whole.size), np.empty((len(whole), ENTRY_FIELDS), np.int64)
        machine.keep(_lay(whole, may_squeeze[part * PACKED_ROWS // PANEL :], room, listed))
        entries.append(listed)
    return np.concatenate(entries)


@kernel
def _lay(whole: Array, may_squeeze: Array, room: Array, entries: Array) -> int:
    """Returns the words of `room` that were used."""
    count, steps, _ = whole.shape
    used = 0
    for panel in range(count):
        source, target = start(whole) + panel * steps * PANEL, start(room) + used
        strays = WHOLE
        if may_squeeze[panel]:
            for half in (0, LANES):
                _squeeze(source + half, steps, target + half)
            strays = _list_strays(source, steps, target)
        if strays == WHOLE:
            arithmetic.copy(source, steps * PANEL, target, steps * PANEL)
        entries[panel, ADDRESS], entries[panel, STRAYS] = simd.address_of(target), strays
        used += words_of(steps, strays)
    return used


@routine
def words_of(steps: int, strays: int) -> int:
    return steps * PANEL if strays == WHOLE else (1 + steps // 4 * 3) * PANEL - (-2 * strays // LANES) * LANES


@routine
def lines_from(panel: Pointer, step: int) -> Pointer:
    """Of a squeezed panel."""
    return panel + words_of(step, 0)


@routine
def _squeeze(source: Pointer, steps: int, target: Pointer) -> None:
    """Sixteen columns."""
    top = splat(SPAN)
    for step in range(steps):
        pairs = load(source + step * PANEL, LANES)
        top = maximum(top, maximum(pairs & EXPONENT, pairs >> 16 & EXPONENT))
    floor, squares, most_squares = top - SPAN, splat(0.0), splat(0.0)
    for step in range(0, steps, 4):
        line = source + step * PANEL
        a, b = _code(line, floor), _code(line + PANEL, floor)
        c, d = _code(line + 2 * PANEL, floor), _code(line + 3 * PANEL, floor)
        rest, line = d ^ _fourth(a, b, c), lines_from(target, step)
        store(line, a | (rest & 0x000F000F) << FOURTH_SHIFTS[0], LANES)
        store(line + PANEL, b | (rest & 0x00F000F0) << FOURTH_SHIFTS[1], LANES)
        store(line + 2 * PANEL, c | (rest & 0x07000700) << FOURTH_SHIFTS[2] | (rest & 0x80008000) >> 1, LANES)
        squares = squares if 2 * step % integers.STRETCH else splat(0.0)
        squares = squares + (_squares(a) + _squares(b) + _squares(c) + _squares(d))
        most_squares = maximum(most_squares, squares)
    store(target, floor << 16 | _rounder(most_squares), LANES)


@routine
def _code(line: Pointer, floor: Words) -> Words:
    pairs = load(line, LANES)
    even, odd = pairs & (SIGN | SIZE), pairs >> 16
    even = simd.if_less(even & SIZE, floor, splat(0), even - floor)
    return (even | simd.if_less(odd & SIZE, floor, splat(0), odd - floor) << 16) & CODES


@routine
def _squares(codes: Words) -> Floats:
    lifted = codes + LIFT * 0x10001
    even, odd = as_floats(lifted << 16), as_floats(lifted & HIGH_HALF)
    return even * even + odd * odd


@routine
def _rounder(squares: Floats) -> Words:
    """For the finest unit at which each weight fits 16 bits, and no stretch is longer than two LENGTHs."""
    unit = splat(2.0**-14)
    for _ in range(5):  # a stretch of the largest codes is 2^4.5 times as long as one of them
        unit = simd.if_less(unit * unit * (2.0 * integers.LENGTH) ** 2, squares, unit + unit, unit)
    return (as_words(unit * ROUNDER) >> 16) - LIFT


@routine
def units_of(header: Pointer) -> Floats:
    """What 1 stands for among the integers of 16 columns."""
    words = load(header, LANES)
    return as_floats((words & HIGH_HALF) + ((words & EXPONENT) << 16) - (MANTISSA_BITS << MANTISSA_BITS))


@routine
def _list_strays(source: Pointer, steps: int, panel: Pointer) -> int:
    """Returns their number, or WHOLE."""
    strays, listed = 0, lines_from(panel, steps)
    for word in range(0, steps * PANEL, LANES):
        if not _has_stray(source + word, load(panel + word % PANEL, LANES) >> 16):
            continue
        for place in range(2 * word, 2 * (word + LANES)):
            bits = source[place // 2] >> place % 2 * 16 & (SIGN | SIZE)
            if bits & SIZE >= panel[place // 2 % PANEL] >> 16:
                continue
            if strays == 2 * steps * PANEL // WEIGHTS_PER_STRAY:
                return WHOLE
            listed[2 * strays], listed[2 * strays + 1] = place, bits << 16
            strays += 1
    return strays


@routine
def _has_stray(line: Pointer, floor: Words) -> bool:
    pairs = load(line, LANES)
    even, odd = pairs & SIZE, pairs >> 16 & SIZE
    below = simd.if_less(simd.if_less(even, odd, even, odd), floor, splat(1.0), splat(0.0))
    return bool(simd.lane_sum(below) > 0)


@simd.instruction
def _fourth(a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), emit_fourth


@routine
def _stray(panel: Pointer, steps: int, number: int) -> tuple[int, int, np.float32]:
    """Gives a stray weight's depth, column and value."""
    listed = lines_from(panel, steps) + 2 * number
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
def read_column(entry: Pointer, steps: int, plain: bool, column: int, depth: int, target: Pointer) -> None:
    panel = simd.words_at(entry[ADDRESS])
    words, pitch = panel + column, PANEL
    if entry[STRAYS] != WHOLE:
        words, pitch = simd.stack(np.uint32, steps), 1
        floors = (panel[column] >> 16) * 0x10001
        for step in range(0, steps, 4):
            line = lines_from(panel, step) + column
            a, b, c = line[0], line[PANEL], line[2 * PANEL]
            for offset, codes in enumerate((a, b, c, _fourth(a, b, c))):
                words[step + offset] = (codes & CODES) + floors
    for at in range(depth):
        target[at] = _value_at(words, pitch, at, not plain)
    for number in range(entry[STRAYS]):
        at, own_column, value = _stray(panel, steps, number)
        if own_column == column:
            target[at] = value
