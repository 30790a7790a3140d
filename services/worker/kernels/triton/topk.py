"""Exact top-k by radix selection: four counting passes find the k-th score, and a fifth lists the best.

Nothing is held in a buffer that could overflow, however many scores are close or equal.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.kernels.triton.device import Device, helper, kernel

LEAST_PART = 8  # times top_k: a shorter part would discard too little


@helper
def rank_keys(scores: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores, with both zeros alike."""
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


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


@kernel
def select_best(
    scores: tl.tensor,
    labels: tl.tensor,
    positions: tl.tensor,
    picks: tl.tensor,
    picked_scores: tl.tensor,
    first_row: int,
    stride: int,
    parts: int,
    TOP_K: tl.constexpr,
    LEAST: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """List the best in their own order; among equals the last wins.

    With `picked_scores`, each part of a row nominates its best. With `labels`, the scores are the nominees'.
    """
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(positions + first_row + row) + 1
    part_length = tl.maximum(tl.cdiv(count, parts), LEAST)
    first = tl.program_id(1) * part_length
    scores += row * stride + first
    if picked_scores is None:
        target = (first_row + row) * TOP_K
    else:
        target = (row * parts + tl.program_id(1)) * TOP_K
        count = tl.minimum(count - first, part_length)
    if labels is not None:
        count = count // part_length * TOP_K + tl.minimum(count % part_length, TOP_K)

    floor, losers = tl.full((), 0, tl.uint32), tl.full((), 0, tl.int32)
    if count > TOP_K:
        floor, losers = kth_key(scores, count, tl.full((), TOP_K, tl.int32), STEP)

    better_seen, ties_seen = 0, 0
    for start in range(0, count, STEP):
        places = start + tl.arange(0, STEP)
        inside = places < count
        values = tl.load(scores + places, mask=inside, other=0.0)
        keys = rank_keys(values)
        better, tie = inside & (keys > floor), inside & (keys == floor)
        marks = better.to(tl.int32) + (tie.to(tl.int32) << 16)  # two counts in one scan
        running = tl.cumsum(marks, 0)
        ties = ties_seen + (running >> 16)
        kept = better | (tie & (ties > losers))
        ranks = target + (better_seen + (running & 0xFFFF) + tl.maximum(ties - losers, 0) - 1)
        names = first + places if labels is None else tl.load(labels + row * stride + places, mask=kept)
        tl.store(picks + ranks, names, mask=kept)
        if picked_scores is not None:
            tl.store(picked_scores + ranks, values, mask=kept)
        marked = tl.sum(marks)
        better_seen += marked & 0xFFFF
        ties_seen += marked >> 16
    if picked_scores is None:
        for start in range(count, TOP_K, STEP):
            places = start + tl.arange(0, STEP)
            tl.store(picks + target + places, -1, mask=places < TOP_K)


def longest_in_one_round(top_k: int) -> int:
    return 2 * LEAST_PART * top_k


def count_parts(device: Device, rows: int, longest: int, top_k: int) -> int:
    """Few long rows are shared among programs. With the square root, both rounds are equally long."""
    parts = min(math.isqrt(longest // top_k), 2 * device.family.processors // rows)
    return parts if parts > 1 and longest > longest_in_one_round(top_k) else 1


def top_positions(device: Device, scores: Tensor, positions: Tensor, picks: Tensor, first_row: int) -> None:
    """Fill `picks` from `first_row` on, given scores [rows, longest] up to each row's own position."""
    (rows, longest), top_k, tile = scores.shape, picks.shape[1], device.tiles.scan
    parts = count_parts(device, rows, longest, top_k)
    constants = top_k, LEAST_PART * top_k, tile.columns
    labels = None
    if parts > 1:
        labels = device.empty(rows, parts * top_k, dtype=torch.int32)
        nominees = device.empty(rows, parts * top_k, dtype=torch.float32)
        arrays = scores, None, positions, labels, nominees
        device.launch(select_best, (rows, parts), tile, *arrays, first_row, longest, parts, *constants)
        scores = nominees
    sizes = first_row, scores.shape[1], parts
    device.launch(select_best, (rows,), tile, scores, labels, positions, picks, None, *sizes, *constants)
