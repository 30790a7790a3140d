"""Embeddings, norms, rotation, FP8 rounding and paging."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.formats import FP8_MAX
from fourstroke.worker.kernels.interface import ForwardBatch, Norm, Span, Vocabulary


class ReferenceVocabulary(Vocabulary[Tensor]):
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weight[tokens]

    def logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight).float()


class ReferenceNorm(Norm[Tensor]):
    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight = weight.float()
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), self.weight.shape, self.weight, self.eps).to(x.dtype)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return self(residual.add_(x))


def cos_sin_at(positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    angles = positions[:, None].float() * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * gain


def rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the pairs of x [rows, heads, 2 * pairs], leaving each value in its place. Gives float32."""
    cos, sin = cos_sin[:, None, 0], cos_sin[:, None, 1]
    member = -1 if interleaved else -2
    first, second = x.float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(member)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], member).flatten(-2)


def quantise(x: Tensor, scale_floor: float) -> tuple[Tensor, Tensor]:
    """E4M3 codes of x, and one power-of-two scale [..., 1] for its last dimension."""
    least = (x.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp(min=scale_floor)
    mantissa, exponent = torch.frexp(least)
    scales = torch.ldexp(torch.ones_like(least), exponent - (mantissa == 0.5).int())
    return (x / scales).to(torch.float8_e4m3fn), scales


def as_bytes(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.uint8)


def from_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.flatten().clone().view(dtype).view(*x.shape[:-1], -1).float()


def write_pages(cache: Tensor, entries: Tensor, rows: ForwardBatch[Tensor]) -> None:
    real = rows.positions >= 0
    positions, block_size = rows.positions[real], cache.shape[1]
    cache[rows.block_tables[rows.slots[real], positions // block_size], positions % block_size] = entries[
        real
    ]


def read_pages(cache: Tensor, block_table: Tensor, positions: Tensor) -> Tensor:
    block_size = cache.shape[1]
    return cache[block_table[positions // block_size], positions % block_size]


def runs(rows: ForwardBatch[Tensor]) -> Iterator[Span]:
    """Neighbouring rows of one request, as a span that ends where the furthest of them stands."""
    first_row = 0
    pairs = zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)
    for (slot, real), members in groupby(pairs, lambda pair: (pair[0], pair[1] >= 0)):
        positions = [position for _, position in members]
        if real:
            yield Span(first_row, len(positions), max(positions) + 1 - len(positions), slot)
        first_row += len(positions)


def chunks(span: Span, bytes_per_row: int, budget: int) -> Iterator[slice]:
    """The span's rows, as many at a time as the budget holds, and at least one."""
    step, end = max(budget // bytes_per_row, 1), span.first_row + span.rows
    return (slice(row, min(row + step, end)) for row in range(span.first_row, end, step))
