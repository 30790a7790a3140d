"""Gated MLPs, and routing among them."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.kernels.cpu import simd
from fourstroke.worker.kernels.cpu.machine import FLOAT, Array, Machine, as_vector
from fourstroke.worker.kernels.cpu.matmul import Grouping, Matrix, ProductChain
from fourstroke.worker.kernels.cpu.records import as_record, read_record
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, load, splat, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import FEW_ROWS, share
from fourstroke.worker.kernels.weights import ExpertReader, Weight


class Rule(NamedTuple):
    """The whole-numbered fields of `ExpertsConfig` that routing reads."""

    softmax: int
    groups: int
    chosen_groups: int
    group_judges: int
    normalise: int


class CpuMlps(ProductChain):
    """Several MLPs of one shape; or just one."""

    def __init__(self, machine: Machine, read: ExpertReader, count: int = 1) -> None:
        def gate_above_up(index: int) -> Tensor:
            weights = read(index)
            return weights.gate.above(weights.up).dense()

        self.gate_up = Matrix(machine, gate_above_up, count, gated=True)
        self.down = Matrix(machine, lambda index: read(index).down.dense(), count)
        super().__init__(machine, count, self.gate_up.layout, self.down.layout)


class CpuExperts:
    def __init__(
        self,
        machine: Machine,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        routed: CpuMlps,
        shared: CpuMlps | None,
        held: range | None,
    ) -> None:
        self.config = config
        self.gate = Matrix(machine, lambda _: gate.dense())
        self.bias = as_vector(bias)
        self.rule = as_record(Rule(*(getattr(config, name) for name in Rule._fields)))
        self.routed, self.shared, self.held = routed, shared, held

    def __call__(self, x: Array, choices: list[Array] | None = None) -> Array:
        config = self.config
        shape = len(x), config.chosen
        chosen, weights = np.empty(shape, np.int32), np.empty(shape, FLOAT)
        _route(self.gate(x), self.bias, self.rule, config.scale, chosen, weights)
        if choices is not None:
            choices.append(chosen)
        total = self.shared(x) if self.shared else np.zeros_like(x)
        if self.held is None:
            outputs = self.routed(x, _group(chosen, config.count), config.chosen)
        else:
            outputs = self._run_held(x, chosen - np.int32(self.held.start), len(self.held))
        _combine(weights, outputs, total)
        return total

    def _run_held(self, x: Array, chosen: Array, count: int) -> Array:
        """Products that are not this rank's form one more group, which is never multiplied."""
        foreign = (chosen < 0) | (chosen >= count) | ~x.any(axis=1, keepdims=True)
        chosen[foreign] = count
        order, starts = _group(chosen, count + 1)
        outputs = self.routed(x, Grouping(order, starts[:-1]), self.config.chosen)
        outputs[foreign.ravel()] = 0
        return outputs


def _group(chosen: Array, experts: int) -> Grouping:
    grouping = Grouping(np.empty(chosen.size, np.int32), np.zeros(experts + 1, np.int32))
    _sort_by_expert(chosen.ravel(), grouping.order, grouping.starts)
    return grouping


@kernel
def _route(logits: Array, bias: Array, record: Array, scale: float, chosen: Array, weights: Array) -> None:
    rule = read_record(Rule, record, 0)
    share(_route_row, len(logits), len(logits) >= FEW_ROWS, logits, bias, rule, scale, chosen, weights)


@routine
def _score(logits: Pointer, experts: int, softmax: int, scores: Pointer) -> None:
    if not softmax:
        for expert in range(experts):
            scores[expert] = 1 / (1 + math.exp(-logits[expert]))
        return
    top, total = logits[0], 0.0
    for expert in range(experts):
        top = max(top, logits[expert])
    for expert in range(experts):
        scores[expert] = math.exp(logits[expert] - top)
        total += scores[expert]
    for expert in range(experts):
        scores[expert] /= total


@routine
def _route_row(
    row: int, logits: Array, bias: Array, rule: Rule, scale: float, chosen: Array, weights: Array
) -> None:
    softmax, groups, chosen_groups, group_judges, normalise = rule
    experts, size = len(bias), len(bias) // groups
    scores, merit = simd.stack(np.float32, experts), simd.stack(np.float32, experts)
    open_merit, group_merit = simd.stack(np.float32, experts), simd.stack(np.float32, groups)
    _score(start(logits) + row * logits.shape[1], experts, softmax, scores)
    for expert in range(experts):
        merit[expert] = scores[expert] + bias[expert]
        open_merit[expert] = merit[expert]
    for group in range(groups):
        group_merit[group] = 0
        for _ in range(min(group_judges, size)):
            group_merit[group] += merit[group * size + _take_best(open_merit + group * size, size)]
    for expert in range(experts):
        open_merit[expert] = -np.inf
    for _ in range(chosen_groups):
        first = _take_best(group_merit, groups) * size
        for expert in range(first, first + size):
            open_merit[expert] = merit[expert]

    total = 1e-20
    for rank in range(chosen.shape[1]):
        chosen[row, rank] = _take_best(open_merit, experts)
        total += scores[chosen[row, rank]]
    for rank in range(chosen.shape[1]):
        weights[row, rank] = scores[chosen[row, rank]] * scale / (total if normalise else 1)


@routine
def _take_best(values: Pointer, count: int) -> int:
    """The first place of the largest value, which is struck out."""
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    values[best] = -np.inf
    return best


@kernel
def _sort_by_expert(chosen: Array, order: Array, starts: Array) -> None:
    for expert in chosen:
        starts[expert] += 1
    for expert in range(1, len(starts)):
        starts[expert] += starts[expert - 1]
    for product in range(len(chosen) - 1, -1, -1):
        starts[chosen[product]] -= 1
        order[starts[chosen[product]]] = product


@kernel
def _combine(weights: Array, outputs: Array, total: Array) -> None:
    share(_combine_row, len(weights), len(weights) >= FEW_ROWS, weights, outputs, total)


@routine
def _combine_row(row: int, weights: Array, outputs: Array, total: Array) -> None:
    ranks, width = weights.shape[1], total.shape[1]
    for at in range(0, width, LANES):
        target = start(total) + row * width + at
        sums = load(target, width - at)
        for rank in range(ranks):
            output = load(start(outputs) + (row * ranks + rank) * width + at, width - at)
            sums = simd.fma(output, splat(weights[row, rank]), sums)
        store(target, sums, width - at)
