"""A layer's norm, projections and grouped-query attention in one kernel call.

Each product's weights push the interpreter out of the processor's caches, so a return to Python costs
several microseconds, which shows in a small model's decode step.
"""

import numpy as np

from fourstroke.worker.kernels.cpu import basics, grouped, matmul
from fourstroke.worker.kernels.cpu.basics import CpuNorm
from fourstroke.worker.kernels.cpu.grouped import CpuGroupedAttention
from fourstroke.worker.kernels.cpu.machine import FLOAT, Array
from fourstroke.worker.kernels.cpu.matmul import Layout, Matrix, round_robin
from fourstroke.worker.kernels.cpu.records import read_record
from fourstroke.worker.kernels.cpu.simd import LANES, as_floats, matrix_at, start
from fourstroke.worker.kernels.cpu.target import kernel
from fourstroke.worker.kernels.interface import ForwardBatch


class CpuGroupedBlock:
    def __init__(self, norm: CpuNorm, project: Matrix, attention: CpuGroupedAttention, out: Matrix) -> None:
        self.machine, self.matrices = project.machine, (project, out)  # layouts hold bare addresses
        self.constants = (
            norm.weight, norm.eps, project.layouts, attention.norms, attention.eps, attention.heads,
            attention.sizes, out.layouts,
        )  # fmt: skip

    def __call__(
        self, x: Array | None, residual: Array, cos_sin: Array, cache: Array, rows: ForwardBatch[Array]
    ) -> Array:
        out, (order, starts) = np.empty(residual.shape, FLOAT), round_robin(len(residual), 1)
        self.machine.run_uneven(
            _run, *self.constants, residual if x is None else x, residual, x is not None, cos_sin,
            rows.positions, rows.slots, rows.block_tables, rows.longest, cache, order, starts, out,
        )  # fmt: skip
        return out


@kernel
def _run(
    weight: Array, eps: float, to_heads: Array, head_norms: Array, head_eps: float, heads: Array,
    sizes: Array, from_heads: Array, x: Array, residual: Array, adding: bool, cos_sin: Array,
    positions: Array, slots: Array, block_tables: Array, longest: int, cache: Array, order: Array,
    starts: Array, out: Array, scratch: Array, threads: int,
) -> int:  # fmt: skip
    rows, fan, room = len(positions), np.int64(1), as_floats(start(scratch))
    projected = matrix_at(room, rows, read_record(Layout, to_heads, 0).width)
    mixed = matrix_at(room + projected.size, rows, read_record(Layout, from_heads, 0).depth)
    used = -(-(projected.size + mixed.size) // LANES) * LANES
    words: int = used + max(
        matmul.scratch_words(to_heads, rows, threads),
        grouped.plan(positions, slots, longest, heads, sizes, threads).scratch_words,
        matmul.scratch_words(from_heads, rows, threads),
    )
    if words > len(scratch):
        return words
    normed, rest = out, scratch[used:]
    basics.normalise(x, residual, adding, weight, eps, normed)
    matmul.multiply(normed, fan, order, starts, to_heads, projected, rest, threads)
    grouped.attend(
        projected, head_norms, head_eps, cos_sin, positions, slots, block_tables, longest, heads, cache,
        sizes, mixed, rest, threads,
    )  # fmt: skip
    matmul.multiply(mixed, fan, order, starts, from_heads, out, rest, threads)
    return 0
