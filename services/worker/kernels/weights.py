"""Weights as a checkpoint stores them, before a set of kernels gives them its own layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.weight_formats.base import Encoded
from fourstroke.worker.config.weight_formats.codes import Code


@dataclass(frozen=True)
class Weight:
    """A matrix, [out, in]: plain values, or codes with a scale for each block.

    E4M3 codes have float32 scales. Packed codes are in bytes, lowest bits first, and in blocks of one row.
    """

    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (128, 128)
    packed: Code | None = None
    zero_points: Tensor | None = None  # uint8, one for each block
    gains: Tensor | None = None  # float32, one for each row

    @classmethod
    def of(cls, code: Code, encoded: Encoded) -> "Weight":
        words, scales, block, zero_points, gain = encoded
        if not code.is_packed:
            return cls(words, scales.float(), block)
        gains = None if gain is None else gain.reshape(1).expand(len(words))
        return cls(words.view(torch.uint8), scales, block, code, zero_points, gains)

    def levels(self) -> Tensor:
        """Float32 [out, in], still to be scaled."""
        if self.packed is None:
            return self.values.float()
        table = _levels_of_bytes(self.packed).to(self.values.device)
        levels = functional.embedding(self.values.int(), table).flatten(1)
        if self.zero_points is None:
            return levels.sub_(self.packed.zero_point)
        return levels.sub_(self._for_each_value(self.zero_points, levels))

    def dense(self) -> Tensor:
        if self.scales is None:
            return self.values
        levels, scales = self.levels(), self.scales.float()
        return levels.mul_(
            self._for_each_value(scales if self.gains is None else scales * self.gains[:, None], levels)
        )

    def above(self, lower: "Weight") -> "Weight":
        """One matrix that gives this one's outputs and then `lower`'s. Codes stay codes if the two agree."""
        block = math.gcd(self.block[0], lower.block[0]), self.block[1]
        if self.scales is None or self._format != lower._format or len(self.values) % block[0]:
            return Weight(torch.cat([self.dense(), lower.dense()]))
        zero_points, gains = (
            None if own is None or other is None else torch.cat([own, other])
            for own, other in ((self.zero_points, lower.zero_points), (self.gains, lower.gains))
        )
        scales = torch.cat([self._scales_for(block[0]), lower._scales_for(block[0])])
        return Weight(torch.cat([self.values, lower.values]), scales, block, self.packed, zero_points, gains)

    @property
    def _format(self) -> tuple[object, ...]:
        parts = self.scales, self.zero_points, self.gains
        return self.packed, self.block[1], *(part is None for part in parts)

    def _for_each_value(self, by_block: Tensor, values: Tensor) -> Tensor:
        rows, columns = values.shape
        return by_block.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)[
            :rows, :columns
        ]

    def _scales_for(self, block_rows: int) -> Tensor:
        """Gives the scales for blocks with fewer rows, as a neighbour that was cut elsewhere has."""
        assert self.scales is not None
        if block_rows == self.block[0]:
            return self.scales
        finer = self.scales.repeat_interleave(self.block[0] // block_rows, 0)
        return finer[: -(-len(self.values) // block_rows)]


@cache
def _levels_of_bytes(code: Code) -> Tensor:
    """[256, codes in a byte]."""
    levels, shifts = code.levels, range(0, 8, code.bits)
    return torch.tensor(
        [[levels[(byte >> shift) % len(levels)] for shift in shifts] for byte in range(256)], device="cpu"
    )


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
