"""Routed experts: choose, sort by expert, two grouped matmuls, combine. The host sees none of the counts."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.kernels.triton.device import Device, ceil_div, helper, kernel, padded
from fourstroke.worker.kernels.triton.families import Tile
from fourstroke.worker.kernels.triton.linear import Linear, Mlp, prepare, sum_parts
from fourstroke.worker.kernels.triton.matmul import Matrices, Schedule, choose_tile, multiply
from fourstroke.worker.models.config import ExpertsConfig
from fourstroke.worker.weights import ExpertReader, MlpWeights, Weight

ONE_WARP = Tile(warps=1)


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
    rows: int,
    first_held: int,
    held: int,
    C: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """Choose a row's experts, and add the row to the list of each that is held: `pairs` is [held, rows]."""
    row = tl.program_id(0)
    experts = tl.arange(0, EXPERTS)
    free = experts < C.count
    scores = tl.load(logits + row.to(tl.int64) * C.count + experts, mask=free, other=-float("inf"))
    if C.softmax:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merit = scores + tl.load(bias + experts, mask=free, other=0.0)
    merit = tl.where(merit == merit, merit, -float("inf"))  # NaN must not become a wild address
    if C.chosen_groups < C.groups:
        free = _in_best_groups(merit, experts, C)

    ranks = tl.full((EXPERTS,), -1, tl.int32)
    for rank in range(C.chosen):
        ranks = tl.where(experts == _best(merit, free & (ranks < 0), experts), rank, ranks)
    chosen = ranks >= 0
    if C.normalise:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    experts -= first_held
    here = chosen & (experts >= 0) & (experts < held)
    if live is not None:
        here &= experts < tl.where(tl.load(live + row) != 0, EXPERTS, 0)
    tl.store(weights + row * C.chosen + ranks, tl.where(here, scores * C.scale, 0.0), mask=chosen)
    # The order within a list varies from run to run, but no row's result depends on its neighbours.
    places = tl.atomic_add(counts + experts, 1, mask=here, sem="relaxed")
    tl.store(pairs + experts.to(tl.int64) * rows + places, row * C.chosen + ranks, mask=here)


@kernel
def cut_tiles(
    counts: tl.tensor, tiles: tl.tensor, rows: int, TILE_ROWS: tl.constexpr, EXPERTS: tl.constexpr
) -> None:
    """Cut one expert's list into the tiles of a `Schedule`."""
    expert = tl.program_id(0)
    others = tl.arange(0, EXPERTS)
    tiles += 3 * tl.sum(tl.cdiv(tl.load(counts + others, mask=others < expert, other=0), TILE_ROWS))
    count = tl.load(counts + expert)
    for tile in range(tl.cdiv(count, TILE_ROWS)):
        tl.store(tiles + 3 * tile, expert)
        tl.store(tiles + 3 * tile + 1, expert * rows + tile * TILE_ROWS)
        tl.store(tiles + 3 * tile + 2, tl.minimum(count - tile * TILE_ROWS, TILE_ROWS))


class Experts:
    def __init__(
        self,
        device: Device,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        routed: ExpertReader,
        shared: MlpWeights | None,
        held: range | None = None,
    ) -> None:
        self.device = device
        self.config = config
        self.held, self.skips_zeros = held or range(config.count), held is not None
        # Rounding the router's weights or its logits would choose other experts.
        router = gate.dense()
        exact = device.dtype if router.dtype == device.dtype else torch.float32
        self.router = Linear(device, Matrices.of(device, Weight(router), exact), result=torch.float32)
        self.bias = bias.to(device.place, torch.float32, copy=True)
        self.gate_up, self.down = _stack_experts(device, self.held, routed)
        self.shared: Callable[[Tensor], Tensor] | None = Mlp(device, shared) if shared else None

    def __call__(self, x: Tensor) -> Tensor:
        out = self.device.empty(*x.shape)
        if (shared := self.shared) is None:
            sum_parts(self.device, *self._run_routed(x), None, out)
            return out
        with self.device.beside(lambda: shared(x)) as extra:
            parts, weights = self._run_routed(x)
        sum_parts(self.device, parts, weights, extra, out)
        return out

    def _run_routed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each chosen expert's output [rows, chosen, hidden], and its weight."""
        device, config = self.device, self.config
        pairs, hidden = len(x) * config.chosen, x.shape[1]
        tile = self._choose_tile(len(x))
        schedule, weights = self._route(x, tile)
        gate_up, parts = device.empty(pairs, 1, 2 * config.width), device.empty(pairs, 1, hidden)
        multiply(device, prepare(device, x, self.gate_up, False), self.gate_up, gate_up, tile, schedule)
        inner = prepare(device, gate_up[:, 0], self.down, True)
        multiply(device, inner, self.down, parts, tile, schedule._replace(pairs_per_row=1))
        return parts.view(len(x), config.chosen, hidden), weights

    def _choose_tile(self, rows: int) -> Tile:
        """Loads are uneven, so reckon with twice the mean."""
        return choose_tile(
            self.device.tiles, min(ceil_div(2 * rows * self.config.chosen, self.config.count), rows)
        )

    def _route(self, x: Tensor, tile: Tile) -> tuple[Schedule, Tensor]:
        device, config, held, rows = self.device, self.config, self.held, len(x)
        experts, pair_count = padded(config.count, 32), rows * config.chosen
        most_tiles = (pair_count + min(len(held), pair_count) * (tile.rows - 1)) // tile.rows
        zeros = device.empty(experts + 3 * most_tiles, dtype=torch.int32).zero_()
        counts, tiles = zeros[:experts], zeros[experts:].view(most_tiles, 3)
        pairs = device.empty(len(held), rows, dtype=torch.int32)
        weights = device.empty(rows, config.chosen, dtype=torch.float32)
        live = x.any(dim=1).view(torch.uint8) if self.skips_zeros else None
        arrays = self.router(x), self.bias, live, weights, counts, pairs
        device.launch(route, (rows,), ONE_WARP, *arrays, rows, held.start, len(held), config, experts)
        device.launch(cut_tiles, (len(held),), ONE_WARP, counts, tiles, rows, tile.rows, experts)
        return Schedule(tiles, pairs, config.chosen), weights


def _stack_experts(device: Device, held: range, routed: ExpertReader) -> list[Matrices]:
    """[gate above up, down], filled one expert at a time."""
    stacks: list[Matrices] = []
    for expert, number in enumerate(held):
        weights = routed(number)
        matrices = [Matrices.of(device, weight) for weight in (weights.gate.above(weights.up), weights.down)]
        stacks = stacks or [_room_for(len(held), matrix) for matrix in matrices]
        for stack, matrix in zip(stacks, matrices, strict=True):
            if stack.values.dtype != matrix.values.dtype:
                raise StartupError("The routed experts of a layer must be all FP8 or all unquantised.")
            stack.values[expert] = matrix.values[0]
            if stack.scales is not None and matrix.scales is not None:
                stack.scales[expert] = matrix.scales[0]
    return stacks


def _room_for(count: int, matrix: Matrices) -> Matrices:
    values, scales = matrix.values, matrix.scales
    return replace(
        matrix,
        values=values.new_empty(count, *values.shape[1:]),
        scales=None if scales is None else scales.new_empty(count, *scales.shape[1:]),
    )
