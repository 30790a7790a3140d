"""Lays a packed matrix out on the device, as `Packing` describes it and as `packed` reads it."""

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.weight_formats.codes import Code
from fourstroke.worker.config.weight_formats.packing import GRAIN, Packing
from fourstroke.worker.kernels.triton.packed import RUN_WORDS
from fourstroke.worker.kernels.weights import Weight

E2M1_GAIN = 2.0**7  # a widened code times its widened scale falls short of the weight by this


def packing_for(weight: Weight, dtype: torch.dtype) -> Packing | None:
    """None if the matrix is not packed, or has to be widened."""
    if weight.packed is None or weight.scales is None:
        return None
    if weight.packed is Code.E2M1 and weight.scales.dtype != torch.float8_e4m3fn:
        return None
    inputs = weight.values.shape[1] * 8 // weight.packed.bits
    return Packing.of(weight.packed, inputs, weight.block[1], weight.zero_points is not None, dtype.itemsize)


def pack(weight: Weight, packing: Packing, place: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The words and the table."""
    assert weight.scales is not None

    def for_each_group(by_block: Tensor) -> Tensor:
        if (repeats := weight.block[1] // packing.group) > 1:
            by_block = by_block.repeat_interleave(repeats, 1)
        return _with_width(by_block, packing.grains * GRAIN // packing.group)

    codes = _with_width(weight.values.to(place), 4 * packing.words)
    scales = for_each_group(weight.scales.to(place).float())
    gains = torch.ones(len(codes), device=place) if weight.gains is None else weight.gains.to(place)
    if packing.floating:
        codes, scales, gains = _with_signs_of(scales, codes), _as_e5m3(scales), gains * E2M1_GAIN
    else:
        scales = scales.to(dtype)
    zero_points = [] if weight.zero_points is None else [for_each_group(weight.zero_points.to(place))]
    fields = [
        each.contiguous().view(len(codes), packing.grains, -1).view(torch.uint8)
        for each in (scales, *zero_points)
    ]
    entries = _with_width(torch.cat(fields, dim=2), 4 * packing.entry_words).view(torch.int32)
    table = torch.cat([entries.flatten(1), gains[:, None].view(torch.int32)], dim=1)
    return _interleaved(codes, packing.bits).view(torch.int32), table.T.contiguous()


def _interleaved(codes: Tensor, bits: int) -> Tensor:
    """Field p of a run's half word j becomes the run's input 32 p + j."""
    rows = len(codes)
    if bits == 8:
        return codes.reshape(rows, -1, 2, 2 * RUN_WORDS.value).mT.reshape(rows, -1)
    fields = codes.reshape(rows, -1, 2, 2, RUN_WORDS.value)
    low, high = fields[:, :, :, 0], fields[:, :, :, 1]
    halves = torch.stack([low & 0x0F | high << 4, low >> 4 | high & 0xF0], dim=-1)
    return halves.flatten(3).mT.reshape(rows, -1)


def _as_e5m3(scales: Tensor) -> Tensor:
    """The size of E4M3 values times 2^7, exactly. None is subnormal, so a shift widens it."""
    return ((scales.abs() * 2.0**7).half().view(torch.int16) >> 7).to(torch.uint8)


def _with_signs_of(scales: Tensor, codes: Tensor) -> Tensor:
    """`_as_e5m3` keeps neither a sign nor a zero, so a group's E2M1 codes take them over."""
    groups, scales = codes.reshape(*scales.shape, -1), scales[:, :, None]
    return (torch.where(scales < 0, groups ^ 0x88, groups) * (scales != 0)).flatten(1)


def _with_width(values: Tensor, width: int) -> Tensor:
    return values if values.shape[-1] == width else functional.pad(values, (0, width - values.shape[-1]))
