"""Evens out the channels of integer products, by powers of two, which change no product.

Integers share one unit, so a huge channel would coarsen its neighbours even if only tiny weights read it.
Once one operand's channels are alike in size, a channel is huge in the other only if it rules the result.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.kernels.cpu.machine import Array
from fourstroke.worker.kernels.cpu.simd import LANES
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.tiles import PANEL

# In powers of two from the usual size.
LEAST_SHIFT, MOST_SHIFT = 2, 60
MOST_UNEVEN = 5  # a channel this far out can cost about half of what rounding to BF16 does

_SIZE, _OCTAVE = 0x7FFF, 128  # without its sign, a BF16 value's bits are near enough to its logarithm
_SAMPLED_BLOCKS = 15


class Balanced(NamedTuple):
    """x @ original.T == (x * gains) @ matrix.T"""

    matrix: Tensor
    gains: Array  # zero for a channel that nothing reads
    uneven: Array  # for each panel, whether its own sizes are still too far apart for integers


def shifts_for(log_sizes: Array) -> Array:
    """The power of two by which each size exceeds the usual one; zero if that is small, or not finite."""
    known = np.isfinite(log_sizes)
    excess = np.where(known, log_sizes - (np.median(log_sizes[known]) if known.any() else 0), 0)
    shifts: Array = np.where(abs(excess) < LEAST_SHIFT, 0, excess.round().clip(-MOST_SHIFT, MOST_SHIFT))
    return shifts.astype(np.float32)


def balance(matrix: Tensor) -> Balanced:
    matrix = matrix.bfloat16().contiguous()
    sizes = np.empty((-(-len(matrix) // LANES), matrix.shape[1]), np.float32)
    _measure(matrix.view(torch.int16).numpy(), sizes)
    sample = torch.from_numpy(sizes[:: -(-len(sizes) // _SAMPLED_BLOCKS)])
    shifts = shifts_for(sample.nanmedian(dim=0).values.numpy())
    if len(moved := np.flatnonzero(shifts)):
        matrix, before, factors = matrix.clone(), matrix[:, moved], torch.from_numpy(np.exp2(shifts[moved]))
        after = (before / factors).bfloat16()
        exact = (after * factors == before).all(dim=0)  # unless a weight leaves BF16's range
        matrix[:, moved] = torch.where(exact, after, before)
        shifts[moved] *= exact.numpy()
        _measure(matrix.view(torch.int16).numpy(), sizes)
    blank = np.isnan(sizes)
    read, used = ~blank.all(axis=0), ~blank.all(axis=1)
    uneven = used & (read & ~(abs(sizes) <= MOST_UNEVEN)).any(axis=1)
    by_panel = np.logical_or.reduceat(uneven, range(0, len(sizes), PANEL // LANES))
    return Balanced(matrix, np.exp2(shifts) * (read | ~read.any()), by_panel)


@kernel
def _measure(bits: Array, sizes: Array) -> None:
    """For each block of 16 outputs, each channel's size in powers of two from the mean; NaN if all zeros.

    The size is that of its largest weight there, which chance seldom makes small.
    """
    for block in range(len(sizes)):
        own = sizes[block]
        for at in range(len(own)):
            own[at] = -np.inf
        for row in range(block * LANES, min((block + 1) * LANES, len(bits))):
            _note_row(bits[row], own)
        total = count = 0
        for at in range(len(own)):
            total += int(own[at]) if own[at] > -np.inf else 0
            count += own[at] > -np.inf
        mean = np.float32(total / max(count, 1))
        for at in range(len(own)):
            own[at] = (own[at] - mean) / np.float32(_OCTAVE) if own[at] > -np.inf else np.float32(np.nan)


@routine
def _note_row(bits: Array, sizes: Array) -> None:
    """Each output has a unit of its own, so its weights are measured from their own mean."""
    total = count = np.uint32(0)
    for at in range(len(bits)):
        total = np.uint32(total + (bits[at] & _SIZE))
        count = np.uint32(count + (bits[at] & _SIZE != 0))
    mean = np.int32(int(total) // max(int(count), 1))
    for at in range(len(bits)):
        size = np.int32(bits[at] & _SIZE)
        sizes[at] = max(sizes[at], np.float32(np.int32(size - mean)) if size else np.float32(-np.inf))
