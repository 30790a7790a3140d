"""Chooses each row's experts, and schedules the rows. The host sees none of the counts."""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.activations import Parts, load_sums
from fourstroke.worker.kernels.triton.jit import follow, helper, kernel, padded
from fourstroke.worker.kernels.triton.linear import Linear
from fourstroke.worker.kernels.triton.matmul import Matrices
from fourstroke.worker.kernels.triton.numerics import rank_keys
from fourstroke.worker.kernels.triton.schedule import Schedule, cut_tiles
from fourstroke.worker.kernels.weights import Weight

ONE_WARP = Tile(warps=1)
MOST_UNSORTED_ROWS = 16


@helper
def _best(merit: tl.tensor, free: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The lowest number among the free entries of highest merit."""
    top = tl.max(tl.where(free, merit, -float("inf")))
    return tl.min(tl.where(free & (merit == top), numbers, 1 << 30))


@helper
def _in_best_groups(merit: tl.tensor, experts: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A group is as good as the sum of its best one or two experts."""
    SIZE: tl.constexpr = C.count // C.groups
    groups = experts // SIZE
    group_merit = tl.zeros_like(merit)
    for group in range(C.groups):
        members = groups == group
        total = tl.max(tl.where(members, merit, -float("inf")))
        if SIZE > 1 and C.group_judges > 1:
            total += tl.max(
                tl.where(members & (experts != _best(merit, members, experts)), merit, -float("inf"))
            )
        group_merit = tl.where(members, total, group_merit)
    losers = experts < C.count
    for _ in range(C.chosen_groups):
        losers &= groups != _best(group_merit, losers, groups)
    return (experts < C.count) & ~losers


@kernel
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    rows: int,
    first_held: int,
    held: int,
    P: tl.constexpr,
    C: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Choose a row's experts and enter them in a `Schedule`'s `pairs`, sorted if there are `counts`.

    If a row has a slot to spare, that is for the shared expert, which is stacked after those that are held.
    """
    experts = tl.arange(0, EXPERTS)
    free = experts < C.count
    correction = tl.load(bias + experts, mask=free, other=0.0)
    follow()
    row = tl.program_id(0)
    scores = tl.where(
        free, load_sums(logits + row.to(tl.int64) * P.row_stride + experts, free, P), -float("inf")
    )
    if C.softmax:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merit = scores + correction
    merit = tl.where(merit == merit, merit, -float("inf"))  # NaN must not become a wild address
    if C.chosen_groups < C.groups:
        free = _in_best_groups(merit, experts, C)

    # A warp finds the largest of its integers in one instruction. No merit has the key 0.
    keys, ranks = tl.where(free, rank_keys(merit), 0), tl.full((EXPERTS,), -1, tl.int32)
    for rank in range(C.chosen):
        best = experts == tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS))
        keys, ranks = tl.where(best, 0, keys), tl.where(best, rank, ranks)
    chosen = ranks >= 0
    if C.normalise:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if ids is not None:
        tl.store(ids + row * C.chosen + ranks, experts, mask=chosen)
    experts -= first_held
    here = chosen & (experts >= 0) & (experts < held)
    if live is not None:
        here &= experts < tl.where(tl.load(live + row) != 0, EXPERTS, 0)
    tl.store(weights + row * SLOTS + ranks, tl.where(here, scores * C.scale, 0.0), mask=chosen)
    if counts is None:
        tl.store(pairs + row * SLOTS + ranks, tl.where(here, experts, -1), mask=chosen)
    else:
        # The order within a list varies from run to run, but no row's result depends on its neighbours.
        places = tl.atomic_add(counts + experts, 1, mask=here, sem="relaxed")
        tl.store(pairs + experts.to(tl.int64) * rows + places, row * SLOTS + ranks, mask=here)

    if C.chosen < SLOTS:
        shared_pair = row * SLOTS + C.chosen
        tl.store(weights + shared_pair, 1.0)
        if counts is None:
            tl.store(pairs + shared_pair, held)
        else:
            tl.store(pairs + held * rows + row, shared_pair)
            tl.store(counts + held, rows)


class ExpertRouter:
    def __init__(
        self,
        device: Device,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        held: range | None,
        stacks_shared: bool,
    ) -> None:
        self.device = device
        self.config = config
        self.held, self.skips_zeros = held or range(config.count), held is not None
        self.slots, self.stacked = config.chosen + stacks_shared, len(self.held) + stacks_shared
        # Rounding the router's weights or its logits would choose other experts.
        dense = gate.dense()
        exact = device.dtype if dense.dtype == device.dtype else torch.float32
        self.gate = Linear(
            device, Matrices.of(device, Weight(dense), exact), None, torch.float32, in_parts=True
        )
        self.bias = bias.to(device.place, torch.float32, copy=True)

    def __call__(self, x: Tensor, tile_rows: int, choices: list[Tensor] | None) -> tuple[Schedule, Tensor]:
        """The schedule, and each pair's weight [rows, slots]."""
        device, held, stacked, rows = self.device, self.held, self.stacked, x.shape[0]
        programs, counts, tiles = rows * self.slots, None, None
        if rows <= MOST_UNSORTED_ROWS:
            pairs = device.empty(rows, self.slots, dtype=torch.int32)
        else:
            programs = (programs + min(stacked, programs) * (tile_rows - 1)) // tile_rows
            counts = device.empty(padded(stacked, 32) + 3 * programs, dtype=torch.int32).zero_()
            tiles = counts[padded(stacked, 32) :]
            pairs = device.empty(stacked, rows, dtype=torch.int32)
        weights = device.empty(rows, self.slots, dtype=torch.float32)
        live = x.any(dim=1).view(torch.uint8) if self.skips_zeros else None
        ids = None
        if choices is not None:
            choices.append(ids := device.empty(rows, self.config.chosen, dtype=torch.int32))
        logits = self.gate(x)
        device.launch(
            route, (rows,), ONE_WARP,
            logits, self.bias, live, weights, counts, pairs, ids, rows, held.start, len(held),
            Parts.of(logits), self.config, padded(self.config.count, 32), self.slots,
        )  # fmt: skip
        if tiles is not None:
            device.launch(
                cut_tiles, (stacked,), ONE_WARP, counts, tiles, rows, tile_rows, padded(stacked, 32)
            )
        return Schedule(tiles, pairs, rows, programs), weights
