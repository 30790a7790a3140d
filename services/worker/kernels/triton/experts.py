"""A layer of experts: route, project up, project down, combine."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.families import ExpertTiles
from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.expert_down import FusedDown
from fourstroke.worker.kernels.triton.jit import power_of_two_within
from fourstroke.worker.kernels.triton.linear import Mlp, count_slices, prepare, sum_parts
from fourstroke.worker.kernels.triton.matmul import Matrices, Product
from fourstroke.worker.kernels.triton.routing import ExpertRouter
from fourstroke.worker.kernels.triton.schedule import Schedule
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight


class _Projections:
    """Both products of the stacked experts, under one pair of tiles."""

    def __init__(
        self, device: Device, gate_up: Matrices, down: Matrices, tiles: ExpertTiles, slots: int
    ) -> None:
        self.device = device
        self.slots = slots
        self.tile_rows = tiles.up.rows
        self.up = Product(device, gate_up, tiles.up, count_slices(gate_up, tiles.up.slices), slots=slots)
        self.down = Product(device, down, tiles.up, slots=slots, x_by_pair=True)
        self.fused_down = FusedDown.of(device, down, tiles.down, slots)
        self.up_group, self.down_group = gate_up.activation_group(device), down.activation_group(device)
        _, self.hidden, self.width = down.values.shape

    def __call__(self, x: Tensor, schedule: Schedule) -> Tensor:
        """Each pair's output, [pairs, parts, hidden]."""
        device, pairs, slices = self.device, schedule.rows * self.slots, self.up.slices
        gate_up = device.empty(pairs, slices, 2 * self.width, dtype=torch.float32 if slices > 1 else None)
        self.up(prepare(device, x, self.up_group), gate_up, schedule)
        if self.fused_down:
            return self.fused_down(gate_up, schedule)
        out = device.empty(pairs, 1, self.hidden)
        self.down(prepare(device, gate_up, self.down_group, gated=True), out, schedule)
        return out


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
        numbers = held or range(config.count)
        first = _matrices(device, routed(numbers[0]))
        own = _matrices(device, shared) if shared else []
        # A shared expert that is shaped like the others is one more of them, which every row chooses.
        stacks_shared = _layout(own) == _layout(first)
        self.shared: Callable[[Tensor], Tensor] | None = None
        if shared and not stacks_shared:
            self.shared = Mlp(device, shared)
        self.router = ExpertRouter(device, config, gate, bias, held, stacks_shared)

        stacks = [_room_for(self.router.stacked, matrix) for matrix in first]
        if device.place.type != "meta":  # which has no values to copy
            _put(stacks, 0, first)
            for place, number in enumerate(numbers[1:], 1):
                _put(stacks, place, _matrices(device, routed(number)))
            if stacks_shared:
                _put(stacks, len(numbers), own)

        self.lone, self.few, self.many = (
            _Projections(device, stacks[0], stacks[1], tiles, self.router.slots)
            for tiles in (device.tiles.lone_experts, device.tiles.few_experts, device.tiles.many_experts)
        )
        # Loads are uneven, so reckon with twice the mean.
        fitting = self.few.tile_rows * config.count // (2 * config.chosen)
        self.few_rows = max(power_of_two_within(fitting), self.few.tile_rows)

    def __call__(self, x: Tensor, choices: list[Tensor] | None = None) -> Tensor:
        out = self.device.empty(*x.shape)
        if (shared := self.shared) is None:
            parts, weights = self._run_stacked(x, choices)
            return sum_parts(self.device, parts, out, weights)
        with self.device.beside(lambda: shared(x)) as extra:
            parts, weights = self._run_stacked(x, choices)
        return sum_parts(self.device, parts, out, weights, extra)

    def _run_stacked(self, x: Tensor, choices: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        """Each pair's output, and its weight."""
        rows = x.shape[0]
        projections = self.lone if rows == 1 else self.few if rows <= self.few_rows else self.many
        schedule, weights = self.router(x, projections.tile_rows, choices)
        return projections(x, schedule), weights


def _matrices(device: Device, weights: MlpWeights) -> list[Matrices]:
    """Gate above up, and down."""
    return [Matrices.of(device, weight) for weight in (weights.gate.above(weights.up), weights.down)]


def _layout(matrices: Iterable[Matrices]) -> list[tuple[object, ...]]:
    return [(each.values.shape[1:], each.values.dtype, each.block) for each in matrices]


def _room_for(count: int, matrix: Matrices) -> Matrices:
    values, scales = matrix.values, matrix.scales
    return replace(
        matrix,
        values=values.new_empty(count, *values.shape[1:]),
        scales=None if scales is None else scales.new_empty(count, *scales.shape[1:]),
    )


def _put(stacks: list[Matrices], place: int, matrices: list[Matrices]) -> None:
    if _layout(stacks) != _layout(matrices):
        raise StartupError("The routed experts of a layer must be all FP8 or all unquantised.")
    for stack, matrix in zip(stacks, matrices, strict=True):
        stack.values[place] = matrix.values[0]
        if stack.scales is not None and matrix.scales is not None:
            stack.scales[place] = matrix.scales[0]
