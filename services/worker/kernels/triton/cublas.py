"""Large dense products, where cuBLAS beats the Triton tiles."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.activations import ROW_ALIGNMENT, Operand
from fourstroke.worker.kernels.triton.matmul import Matrices

log = logging.getLogger(__name__)

BLOCK = 128

# From an operand and its number of rows to [rows, outputs].
LibraryProduct = Callable[[Operand, int], Tensor]


def cublas_product(device: Device, matrix: Matrices, result: torch.dtype) -> LibraryProduct | None:
    """None if cuBLAS does not take this matrix on this card."""
    weights = matrix.values[0].T
    if not device.has_cublas or device.dtype == torch.float32 or matrix.packing:
        return None
    if matrix.scales is None:
        if weights.dtype != device.dtype:
            return None
        return lambda x, rows: device.mm(x.values, weights, result)
    if matrix.block != (BLOCK, BLOCK) or result != device.dtype or not _takes_fp8(device, *weights.shape):
        return None
    scales = matrix.scales[0].T

    def multiply(x: Operand, rows: int) -> Tensor:
        assert x.scales is not None
        return device.scaled_mm(x.values, x.scales.T, weights, scales)[:rows]

    return multiply


@cache
def _takes_fp8(device: Device, inputs: int, outputs: int) -> bool:
    """What torch offers depends on its version and on CUDA's, so it is tried once."""
    if not device.family.cublas_fp8 or inputs % (ROW_ALIGNMENT * BLOCK) or outputs % 16:
        return False
    x = Operand.room_for(device, ROW_ALIGNMENT, inputs, BLOCK)
    weights = device.empty(outputs, inputs, dtype=device.codes)
    scales = device.empty(-(-outputs // BLOCK), inputs // BLOCK, dtype=torch.float32)
    assert x.scales is not None
    try:
        device.scaled_mm(x.values, x.scales.T, weights.T, scales.T)
    except (RuntimeError, ValueError) as refusal:
        log.info("Triton multiplies the %d x %d matrices, which cuBLAS refused: %s", outputs, inputs, refusal)
        return False
    return True
