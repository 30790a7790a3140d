"""How a GPU holds quantised weights. The memory plan and the Triton kernels both ask here."""

import math
from dataclasses import dataclass

from fourstroke.worker.config.weight_formats.codes import Code

GRAIN = 128  # inputs; a packed row is padded to a multiple of them
LEAST_GROUP = 16


def fits_a_tile(block_inputs: int) -> bool:
    """Whether FP8 blocks of this width stay FP8."""
    return block_inputs >= 32 and block_inputs.bit_count() == 1


@dataclass(frozen=True)
class Packing:
    """A packed matrix is two arrays of 32-bit words: its codes [outputs, words], and [table_rows, outputs].

    An output's column of the table holds an entry for each grain of inputs, and then a float32 gain. An entry
    holds the grain's scales and then any zero points.
    """

    bits: int
    floating: bool  # codes are E2M1, not integers
    inputs: int
    group: int  # inputs under one scale
    scale_bits: int
    has_zero_points: bool  # of a byte each

    @classmethod
    def of(
        cls, code: Code, inputs: int, group: int, has_zero_points: bool, value_bytes: int
    ) -> "Packing | None":
        """None if the groups are too fine for the kernels."""
        group, floating = math.gcd(group, GRAIN), code is Code.E2M1
        if group < LEAST_GROUP or inputs * code.bits % 32:
            return None
        return cls(code.bits, floating, inputs, group, 8 if floating else 8 * value_bytes, has_zero_points)

    @property
    def grains(self) -> int:
        return -(-self.inputs // GRAIN)

    @property
    def words(self) -> int:
        return self.grains * GRAIN * self.bits // 32

    @property
    def entry_words(self) -> int:
        return -(-GRAIN // self.group * (self.scale_bits + 8 * self.has_zero_points) // 32)

    @property
    def table_rows(self) -> int:
        return self.grains * self.entry_words + 1
