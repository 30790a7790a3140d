"""Stacks a layer's experts on the device, so that one launch serves them all."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.matmul import Matrices
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight

log = logging.getLogger(__name__)


class ExpertStacks(NamedTuple):
    gate_up: Matrices
    down: Matrices
    has_shared: bool  # as the last of the stack


def stack_experts(
    device: Device,
    routed: ExpertReader,
    numbers: range,
    shared: MlpWeights | None,
    widened: Collection[int] = (),
) -> ExpertStacks:
    """A shared expert of the others' shape and format is one more of them, which every row chooses.

    If the routed experts differ in the format of a projection, they are all read again, with it `widened`.
    """
    first = _matrices(device, routed(numbers[0]), widened)
    own = _matrices(device, shared) if shared else []
    has_shared = _layout(own) == _layout(first)
    stacks = [_room_for(len(numbers) + has_shared, matrix) for matrix in first]
    if device.place.type != "meta":  # which has no values to copy
        for place, number in enumerate(numbers):
            matrices = _matrices(device, routed(number), widened) if place else first
            pairs = zip(_layout(stacks), _layout(matrices), strict=True)
            if unlike := {index for index, (left, right) in enumerate(pairs) if left != right}:
                log.warning(
                    "Experts %d and %d differ in format, so their layer is widened", numbers[0], number
                )
                del stacks
                return stack_experts(device, routed, numbers, shared, {*widened, *unlike})
            _put(stacks, place, matrices)
        if has_shared:
            _put(stacks, len(numbers), own)
    return ExpertStacks(stacks[0], stacks[1], has_shared)


def _matrices(device: Device, weights: MlpWeights, widened: Collection[int] = ()) -> list[Matrices]:
    """Gate above up, and down."""
    return [
        Matrices.of(device, Weight(weight.dense()) if index in widened else weight)
        for index, weight in enumerate((weights.gate.above(weights.up), weights.down))
    ]


def _layout(matrices: Iterable[Matrices]) -> list[tuple[object, ...]]:
    return [(each.values.shape[1:], each.values.dtype, each.block, each.packing) for each in matrices]


def _room_for(count: int, matrix: Matrices) -> Matrices:
    values, scales = matrix.values, matrix.scales
    return replace(
        matrix,
        values=values.new_empty(count, *values.shape[1:]),
        scales=None if scales is None else scales.new_empty(count, *scales.shape[1:]),
    )


def _put(stacks: list[Matrices], place: int, matrices: list[Matrices]) -> None:
    for stack, matrix in zip(stacks, matrices, strict=True):
        stack.values[place] = matrix.values[0]
        if stack.scales is not None and matrix.scales is not None:
            stack.scales[place] = matrix.scales[0]
