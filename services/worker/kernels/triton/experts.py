"""A layer of experts: route, project up, project down, combine."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fourstroke.worker.config.families import ExpertTiles, Tile
from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.expert_down import FusedDown
from fourstroke.worker.kernels.triton.expert_stacks import stack_experts
from fourstroke.worker.kernels.triton.jit import power_of_two_within
from fourstroke.worker.kernels.triton.linear import Mlp, count_slices, prepare, sum_parts
from fourstroke.worker.kernels.triton.matmul import Matrices, Product, tiles_for
from fourstroke.worker.kernels.triton.routing import ExpertRouter
from fourstroke.worker.kernels.triton.schedule import Schedule
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight


class _Projections:
    """Both products of the stacked experts, for one range of rows."""

    def __init__(
        self,
        device: Device,
        gate_up: Matrices,
        down: Matrices,
        up_tile: Tile,
        down_tiles: ExpertTiles,
        slots: int,
    ) -> None:
        """The two may differ in format, and so in tiles. They share a schedule, and so their rows."""
        self.device = device
        self.slots = slots
        self.tile_rows = rows = up_tile.rows
        self.up = Product(device, gate_up, up_tile, count_slices(gate_up, up_tile.slices), slots=slots)
        self.down = Product(device, down, replace(down_tiles.up, rows=rows), slots=slots, x_by_pair=True)
        self.fused_down = FusedDown.of(device, down, replace(down_tiles.down, rows=rows), slots)
        self.up_group, self.down_group = gate_up.activation_group(device), down.activation_group(device)
        _, self.hidden, self.width = down.shape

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
        gate_up, down, stacks_shared = stack_experts(device, routed, held or range(config.count), shared)
        self.shared: Callable[[Tensor], Tensor] | None = None
        if shared and not stacks_shared:
            self.shared = Mlp(device, shared)
        self.router = ExpertRouter(device, config, gate, bias, held, stacks_shared)

        for_up, for_down = tiles_for(device, gate_up), tiles_for(device, down)
        self.lone, self.few, self.many = (
            _Projections(device, gate_up, down, up_tiles.up, down_tiles, self.router.slots)
            for up_tiles, down_tiles in (
                (for_up.lone_experts, for_down.lone_experts),
                (for_up.few_experts, for_down.few_experts),
                (for_up.many_experts, for_down.many_experts),
            )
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
