"""Embeddings, norms and rotary angles."""

import math

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.kernels.cpu import arithmetic, panels
from fourstroke.worker.kernels.cpu.machine import FLOAT, Array, as_vector
from fourstroke.worker.kernels.cpu.matmul import Matrix
from fourstroke.worker.kernels.cpu.simd import LANES, load, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import FEW_ROWS, share
from fourstroke.worker.kernels.cpu.tiles import PANEL, PLAIN
from fourstroke.worker.kernels.interface import Norm, Vocabulary


class CpuVocabulary(Vocabulary[Array]):
    """Embeddings are read out of the packed matrix, so a tied head needs no second copy."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    def embed(self, tokens: Array) -> Array:
        matrix = self.matrix
        out = np.empty((len(tokens), matrix.depth), np.float32)
        _embed(tokens, matrix.entries, matrix.steps, matrix.kind == PLAIN, out)
        if len(matrix.gains):
            out *= matrix.gains
        return out

    def logits(self, hidden: Array) -> Tensor:
        return torch.from_numpy(self.matrix(hidden))


@kernel
def _embed(tokens: Array, entries: Array, steps: int, plain: bool, out: Array) -> None:
    share(_embed_row, len(tokens), len(tokens) >= FEW_ROWS, tokens, entries, steps, plain, out)


@routine
def _embed_row(row: int, tokens: Array, entries: Array, steps: int, plain: bool, out: Array) -> None:
    panel, column = divmod(tokens[row], PANEL)
    panels.read_column(start(entries[0, panel]), steps, plain, column, out.shape[1], start(out[row]))


class CpuNorm(Norm[Array]):
    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight = as_vector(weight)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        x, out = np.ascontiguousarray(x), np.empty(x.shape, FLOAT)
        normalise(x, x, False, self.weight, self.eps, out)
        return out

    def add(self, x: Array, residual: Array) -> Array:
        out = np.empty(x.shape, FLOAT)
        normalise(x, residual, True, self.weight, self.eps, out)
        return out


@kernel
def normalise(x: Array, residual: Array, adding: bool, weight: Array, eps: float, out: Array) -> None:
    share(_norm_row, len(x), len(x) >= FEW_ROWS, x, residual, adding, weight, eps, out)


@routine
def _norm_row(
    row: int, x: Array, residual: Array, adding: bool, weight: Array, eps: float, out: Array
) -> None:
    width = len(weight)
    addend, total = start(x) + row * width, start(residual) + row * width
    if adding:
        for at in range(0, width, LANES):
            store(total + at, load(total + at, width - at) + load(addend + at, width - at), width - at)
    arithmetic.rms_normalise(total, start(weight), width, eps, start(out) + row * width)


class CpuRotary:
    def __init__(self, frequencies: Tensor, gain: float) -> None:
        self.frequencies = as_vector(frequencies)
        self.gain = float(gain)

    def __call__(self, positions: Array) -> Array:
        cos_sin = np.empty((len(positions), 2, len(self.frequencies)), np.float32)
        _cos_sin(positions, self.frequencies, self.gain, cos_sin)
        return cos_sin


@kernel
def _cos_sin(positions: Array, frequencies: Array, gain: float, cos_sin: Array) -> None:
    for row in range(len(positions)):
        for pair in range(len(frequencies)):
            angle = np.float64(np.float32(positions[row]) * frequencies[pair])
            cos_sin[row, 0, pair] = math.cos(angle) * gain
            cos_sin[row, 1, pair] = math.sin(angle) * gain
