"""Exact top-k. A shortlist that fits a program's registers is found in two passes, and bisected there.

If too many scores tie for that, four counting passes find the k-th score and a fifth lists the best.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.jit import follow, helper, kernel
from fourstroke.worker.kernels.triton.numerics import rank_keys, score_of

LEAST_PART = 8  # times top_k: a shorter part would discard too little
SCORE_ALIGNMENT = 16  # rows of scores that are padded to this are read 16 bytes at a time


@helper
def kth_key(
    scores: tl.tensor, count: tl.tensor, k: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The k-th highest key of `count` scores, and how many with that very key are not among the best k."""
    bins = tl.arange(0, 256)
    floor, ties = tl.full((), 0, tl.uint32), tl.full((), 0, tl.int32)
    for byte in range(4):
        shift = tl.cast(24 - 8 * byte, tl.uint32)
        tally = tl.full((256,), 0, tl.int32)
        for start in range(0, count, STEP):
            places = start + tl.arange(0, STEP)
            keys = rank_keys(tl.load(scores + places, mask=places < count, other=0.0))
            digits = (keys - floor) >> shift
            undecided = (places < count) & (keys >= floor) & (digits < 256)
            tally += tl.histogram((digits & 255).to(tl.int32), 256, mask=undecided)
        above = tl.sum(tally) - tl.cumsum(tally, 0)
        digit = tl.sum((above >= k).to(tl.int32))
        k -= tl.sum(tl.where(bins == digit, above, 0))
        ties = tl.sum(tl.where(bins == digit, tally, 0))
        floor += digit.to(tl.uint32) << shift
    return floor, ties - k


@helper
def _bisect(
    keys: tl.tensor, count: tl.tensor, K: tl.constexpr, SLACK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A floor that K to K + SLACK of `count` keys reach, or else the K-th key; and how many reach it.

    A lane that holds no key has 0.
    """
    low, high = tl.min(keys - 1) + 1, tl.max(keys)
    while (low < high) & (count > K + SLACK):
        middle = high - ((high - low) >> 1)
        reaching = tl.sum((keys >= middle).to(tl.int32))
        enough = reaching >= K
        low, count = tl.where(enough, middle, low), tl.where(enough, reaching, count)
        high = tl.where(enough, high, middle - 1)
    return low, count


@helper
def _load_scores(scores: tl.tensor, places: tl.tensor, count: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """A mask that is constant over ALIGN places lets a thread load them together."""
    values = tl.load(scores + places, mask=places < tl.cdiv(count, ALIGN) * ALIGN)
    return tl.where(places < count, values, -float("inf"))


@helper
def _shortlist(
    scores: tl.tensor,
    count: tl.tensor,
    shortlist: tl.tensor,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """List the places of a superset of the best, in order. Returns its size; only STEP are written.

    Each lane's maximum is one of the scores, so the K-th highest of those cannot exceed the K-th of all.
    """
    lanes = tl.arange(0, STEP)
    best = tl.full((STEP,), -float("inf"), tl.float32)
    for start in tl.range(0, count, STEP, num_stages=3):
        best = tl.maximum(best, _load_scores(scores, start + lanes, count, ALIGN))
    floor, _ = _bisect(rank_keys(best), tl.full((), STEP, tl.int32), TOP_K, STEP // 32)
    least, found = score_of(floor), tl.full((), 0, tl.int32)
    for start in tl.range(0, count, STEP, num_stages=3):
        values = _load_scores(scores, start + lanes, count, ALIGN)
        kept = ~(values < least) & (start + lanes < count)  # NaN stays on the list
        ranks = found + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(shortlist + ranks, start + lanes, mask=kept & (ranks < STEP))
        found += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()  # other threads read the list
    return found


@helper
def _keep(
    keys: tl.tensor, inside: tl.tensor, floor: tl.tensor, losers: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which keys beat `floor`, or equal it after the first `losers` that do; their ranks; and their marks."""
    better, tie = inside & (keys > floor), inside & (keys == floor)
    marks = better.to(tl.int32) + (tie.to(tl.int32) << 16)  # two counts in one scan
    running = tl.cumsum(marks, 0)
    spared = (running >> 16) - losers
    return better | (tie & (spared > 0)), (running & 0xFFFF) + tl.maximum(spared, 0) - 1, marks


@helper
def _write(
    topk_indices: tl.tensor,
    topk_scores: tl.tensor,
    ranks: tl.tensor,
    kept: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    labels: tl.tensor,
    first: tl.tensor,
) -> None:
    names = first + places if labels is None else tl.load(labels + first + places, mask=kept)
    tl.store(topk_indices + ranks, names, mask=kept)
    if topk_scores is not None:
        tl.store(topk_scores + ranks, values, mask=kept)


@kernel
def select_best(
    scores: tl.tensor,
    labels: tl.tensor,
    positions: tl.tensor,
    topk_indices: tl.tensor,
    topk_scores: tl.tensor,
    shortlists: tl.tensor,
    first_row: int,
    stride: int,
    parts: int,
    TOP_K: tl.constexpr,
    LEAST: tl.constexpr,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """List the best in their own order; among equals the last wins.

    With `topk_scores`, each part of a row gives its local top-k. With `labels`, the scores are theirs.
    """
    follow()
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(positions + first_row + row) + 1
    part_length = tl.cdiv(tl.maximum(tl.cdiv(count, parts), LEAST), ALIGN) * ALIGN
    first = tl.program_id(1) * part_length
    scores += row * (stride // ALIGN * ALIGN) + first  # the rounding tells Triton of the alignment
    if topk_scores is None:
        target = (first_row + row) * TOP_K
    else:
        target = (row * parts + tl.program_id(1)) * TOP_K
        count = tl.minimum(count - first, part_length)
    if labels is not None:
        count = count // part_length * TOP_K + tl.minimum(count % part_length, TOP_K)
        first = row * stride
    lanes = tl.arange(0, STEP)

    if shortlists is not None and count > TOP_K:
        listed, found = lanes, count
        if count > STEP:
            shortlist = shortlists + (row * tl.num_programs(1) + tl.program_id(1)) * STEP
            found = _shortlist(scores, count, shortlist, TOP_K, STEP, ALIGN)
            listed = tl.load(shortlist + lanes)
        if (found >= TOP_K) & (found <= STEP):
            held = tl.load(scores + listed, mask=lanes < found, other=0.0)
            held_keys = tl.where(lanes < found, tl.maximum(rank_keys(held), 1), 0)
            least, reaching = _bisect(held_keys, found, TOP_K, 0)
            taken, order, _ = _keep(held_keys, lanes < found, least, reaching - TOP_K)
            _write(topk_indices, topk_scores, target + order, taken, listed, held, labels, first)
            return

    floor, losers = tl.full((), 0, tl.uint32), tl.full((), 0, tl.int32)
    if count > TOP_K:
        floor, losers = kth_key(scores, count, tl.full((), TOP_K, tl.int32), STEP)
    written = target
    for start in range(0, count, STEP):
        values = tl.load(scores + start + lanes, mask=start + lanes < count, other=0.0)
        kept, ranks, marks = _keep(rank_keys(values), start + lanes < count, floor, losers)
        _write(topk_indices, topk_scores, written + ranks, kept, start + lanes, values, labels, first)
        marked = tl.sum(marks)
        written += (marked & 0xFFFF) + tl.maximum((marked >> 16) - losers, 0)
        losers = tl.maximum(losers - (marked >> 16), 0)
    if topk_scores is None:
        for start in range(count, TOP_K, STEP):
            tl.store(topk_indices + target + start + lanes, -1, mask=start + lanes < TOP_K)


def longest_in_one_round(top_k: int) -> int:
    return 2 * LEAST_PART * top_k


def count_parts(device: Device, rows: int, longest: int, top_k: int) -> int:
    """Few long rows are shared among programs. With the square root, both rounds are equally long."""
    parts = min(math.isqrt(longest // top_k), 2 * device.family.processors // rows)
    return parts if parts > 1 and longest > longest_in_one_round(top_k) else 1


def top_positions(
    device: Device, scores: Tensor, positions: Tensor, topk_indices: Tensor, first_row: int
) -> None:
    """Fill `topk_indices` from `first_row` on, given scores [rows, longest] up to each row's own position."""
    (rows, longest), top_k, tile = scores.shape, topk_indices.shape[1], device.tiles.scan
    parts = count_parts(device, rows, longest, top_k)
    alignment = SCORE_ALIGNMENT if longest % SCORE_ALIGNMENT == top_k % SCORE_ALIGNMENT == 0 else 1
    constants = top_k, LEAST_PART * top_k, tile.columns, alignment
    labels = shortlists = None
    if 2 * top_k <= tile.columns:  # otherwise a shortlist would seldom fit
        shortlists = device.empty(rows * parts, tile.columns, dtype=torch.int32)
    if parts > 1:
        labels = device.empty(rows, parts * top_k, dtype=torch.int32)
        candidates = device.empty(rows, parts * top_k, dtype=torch.float32)
        arrays = scores, None, positions, labels, candidates, shortlists
        device.launch(select_best, (rows, parts), tile, *arrays, first_row, longest, parts, *constants)
        scores = candidates
    sizes = first_row, scores.shape[1], parts
    device.launch(
        select_best,
        (rows,),
        tile,
        scores,
        labels,
        positions,
        topk_indices,
        None,
        shortlists,
        *sizes,
        *constants,
    )
