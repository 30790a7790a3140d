"""The Gumbel-max draw that `reference.sampling` defines, without sorting and with few logarithms."""

import numpy as np

from fourstroke.worker.kernels.cpu import arithmetic, simd
from fourstroke.worker.kernels.cpu.machine import Array
from fourstroke.worker.kernels.cpu.selection import find_cut, mass_of
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, as_words, load, splat, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import share
from fourstroke.worker.kernels.reference.sampling import BELOW_ONE, MIX_FIRST, MIX_SECOND, WORD


@kernel
def sample(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array, keys: Array,
    positions: Array, scratch: Array, tokens: Array, threads: int,
) -> None:  # fmt: skip
    """`scratch` has two words per token of the vocabulary for each thread."""
    share(
        _draw_rows, threads, threads > 1,
        logits, temperature, top_k, top_p, min_p, keys, positions, scratch, tokens, threads,
    )  # fmt: skip


@routine
def _draw_rows(
    thread: int, logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array, keys: Array,
    positions: Array, scratch: Array, tokens: Array, threads: int,
) -> None:  # fmt: skip
    size = logits.shape[1]
    for row in range(thread, len(logits), threads):
        tokens[row] = _draw(
            start(logits[row]), size, temperature[row], top_k[row], top_p[row], min_p[row], keys[row],
            positions[row], start(scratch) + thread * 2 * size,
        )  # fmt: skip


@routine
def _draw(
    logits: Pointer, size: int, temperature: float, top_k: int, top_p: float, min_p: float, keys: Array,
    position: int, weights: Pointer,
) -> int:  # fmt: skip
    top = _largest(logits, size)
    if temperature == 0:
        for token in range(size):
            if logits[token] == top:
                return token
        return 0

    for at in range(0, size, LANES):
        weight = arithmetic.exp((load(logits + at, size - at) - top) / temperature)
        store(weights + at, as_words(weight), size - at)
    # Floats that are not negative sort as their words do.
    cut = max(np.int64(as_words(min_p)), np.int64(1))
    if 0 < top_k < size:
        cut = max(cut, find_cut(weights, size, np.int64(top_k), False, weights + size)[0])
    if 0 < top_p < 1:
        mass = 0
        for token in range(size):
            mass += mass_of(weights[token]) if weights[token] >= cut else 0
        cut = max(
            cut, find_cut(weights, size, max(int(mass * np.float64(top_p)), 1), True, weights + size)[0]
        )
    return int(_gumbel_max(weights, size, cut, keys, position))


@routine
def _largest(values: Pointer, count: int) -> np.float32:
    whole = count - count % LANES
    tops = splat(-np.inf)
    for at in range(0, whole, LANES):
        tops = arithmetic.maximum(tops, load(values + at, LANES))
    top: np.float32 = simd.lane_max(tops)
    for at in range(whole, count):
        top = max(top, values[at])
    return top


@routine
def _gumbel_max(weights: Pointer, size: int, cut: int, keys: Array, position: int) -> int:
    where = _mix(np.int64(position))
    first_key, second_key = _mix(where ^ keys[0]), _mix(where + keys[1])
    winner, best = 0, np.float32(0)
    for token in range(size):
        if weights[token] >= cut:
            noise = np.float32(_mix(_mix(token ^ first_key) + second_key))
            uniform = min((noise + np.float32(0.5)) * np.float32(2.0**-32), np.float32(BELOW_ONE))
            weight = as_floats(weights[token])
            # A wait is never shorter than its uniform, so most tokens lose without a logarithm.
            pace = weight / -np.log1p(-uniform) if weight > best * uniform else best
            if pace > best:
                winner, best = token, pace
    return winner


@routine
def _mix(word: int) -> int:
    word &= WORD
    word = (word ^ word >> 16) * MIX_FIRST & WORD
    word = (word ^ word >> 13) * MIX_SECOND & WORD
    return word ^ word >> 16
