"""Weights as a checkpoint stores them, before a set of kernels gives them its own layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Weight:
    """A matrix, [out, in]: plain values, or E4M3 codes with one float32 scale for each block."""

    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (128, 128)

    def dense(self) -> Tensor:
        if self.scales is None:
            return self.values
        rows, columns = self.values.shape
        scales = self.scales.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
        return self.values.float() * scales[:rows, :columns]

    def above(self, lower: "Weight") -> "Weight":
        """One matrix that gives this one's outputs and then `lower`'s. FP8 stays FP8 if blocks line up."""
        block = math.gcd(self.block[0], lower.block[0]), self.block[1]
        if self.scales is not None and lower.scales is not None and len(self.values) % block[0] == 0:
            scales = [self._scales_for(block[0]), lower._scales_for(block[0])]
            return Weight(torch.cat([self.values, lower.values]), torch.cat(scales), block)
        return Weight(torch.cat([self.dense(), lower.dense()]))

    def _scales_for(self, block_rows: int) -> Tensor:
        """Gives the scales for blocks with fewer rows, as a neighbour that was cut elsewhere has."""
        assert self.scales is not None
        if block_rows == self.block[0]:
            return self.scales
        finer = self.scales.repeat_interleave(self.block[0] // block_rows, 0)
        return finer[: -(-len(self.values) // block_rows)]


class MlpWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


# Reads one routed expert, so that a layer's experts never have to be in memory twice.
ExpertReader = Callable[[int], MlpWeights]


class Weights(Protocol):
    """What a model is built from. Names are those of the checkpoint, and a rank gets its own slices."""

    def vector(self, name: str) -> Tensor: ...

    def matrix(self, module: str) -> Weight:
        """`module` is the name without `.weight`."""
