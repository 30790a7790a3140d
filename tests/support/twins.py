"""A set of kernels beside the reference, and inputs to run both on."""

import dataclasses

import numpy as np
import torch

from fourstroke.worker.kernels.interface import ForwardBatch, Span
from fourstroke.worker.kernels.reference import ReferenceKernels
from fourstroke.worker.kernels.reference.basics import cos_sin_at
from fourstroke.worker.kernels.weights import MlpWeights, Weight

# Of the largest value in the result. BF16 rounds to 2^-8 at each of a few stages, on both sides.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2}
JUNK = 1 << 28  # as a block or a position, far outside any array


class Twins:
    def __init__(self, kernel_set, formats, score_budget):
        self.formats = formats
        self.tested = kernel_set(formats, score_budget)
        self.reference = ReferenceKernels(formats, score_budget)

    def both(self, run):
        """`run(kernels)` on the tested set and on the reference, as tensors."""
        return as_tensor(run(self.tested)), as_tensor(run(self.reference))

    def assert_agree(self, run):
        actual, expected = self.both(run)
        limit = TOLERANCES[self.formats.dtype] * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


def as_tensor(array):
    tensor = torch.as_tensor(array).cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def noise(seed, *shape, scale=1.0):
    """Values that BF16 holds exactly, so that every precision starts from the same input."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.bfloat16().float()


def matrix(seed, rows, columns):
    return Weight(noise(seed, rows, columns, scale=columns**-0.5).bfloat16())


def mlp_weights(seed, hidden, width):
    return MlpWeights(
        matrix(seed, width, hidden), matrix(seed + 1, width, hidden), matrix(seed + 2, hidden, width)
    )


def put(kernels, tensor):
    return kernels.array(tensor.numpy().copy())


def poisoned(cache):
    """One layer of a cache, with every bit set: NaN in each format."""
    if isinstance(cache, np.ndarray):
        cache.view(np.uint8)[...] = 255
    else:
        cache.view(torch.uint8).fill_(255)
    return cache[0]


@dataclasses.dataclass
class Pages:
    """Requests of the given lengths on shuffled blocks. Block 0 is unused, and tables end in junk."""

    lengths: list[int]
    block_size: int
    spans: bool = True  # a graph's rows have none

    def __post_init__(self):
        needed = [-(-length // self.block_size) for length in self.lengths]
        self.blocks = sum(needed) + 1
        free = iter(np.random.default_rng(0).permutation(self.blocks - 1) + 1)
        self.tables = np.full((len(needed), max(needed) + 2), JUNK, np.int32)
        for slot, count in enumerate(needed):
            self.tables[slot, :count] = [next(free) for _ in range(count)]

    def rows(self, kernels, last=None, padding=0):
        """The `last[slot]` final positions of each request, or all, and then padding rows."""
        spans, positions, slots = [], [], []
        for slot, (length, count) in enumerate(zip(self.lengths, last or self.lengths, strict=True)):
            if count:
                spans.append(Span(len(positions), count, length - count, slot))
            positions += range(length - count, length)
            slots += [slot] * count
        positions, slots = (
            np.array(positions + [-1] * padding, np.int32),
            np.array(slots + [0] * padding, np.int32),
        )
        arrays = map(kernels.array, (np.zeros_like(positions), positions, slots, self.tables))
        return ForwardBatch(
            *arrays,
            spans=spans if self.spans else (),
            longest=max(span.first_position + span.rows for span in spans),
        )


def cos_sin_for(kernels, rows, rope_dim):
    """The same bits for every set: a cosine's last place could flip a cached value's rounding."""
    cos_sin = cos_sin_at(
        as_tensor(rows.positions), 1 / 10000 ** (torch.arange(0, rope_dim, 2) / rope_dim), 1.0
    )
    return cos_sin.numpy() if isinstance(rows.positions, np.ndarray) else cos_sin.to(kernels.device)
