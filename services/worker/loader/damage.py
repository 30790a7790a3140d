"""Finds weights that cannot be a model's: values that are not finite, and zeros where a download stopped.

Zeros alone prove nothing, since biases, padding rows and the outputs of an inserted layer are zero on
purpose. But those fill whole rows, while a download stops anywhere, and most often leaves the end of a file.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.safetensors_header import EMBEDDING, HEAD
from fourstroke.worker.config.weight_formats.codes import Code
from fourstroke.worker.kernels.weights import Weight
from fourstroke.worker.loader.stored import SCALE_SUFFIX, StoredTensor

Words = NDArray[np.unsignedinteger[Any]]  # the bits of each value

# Without their sign, the bits of infinities and NaNs are the largest numbers, from these on.
_LEAST_NOT_FINITE = {
    torch.float8_e4m3fn: 0x7F,
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float32: 0x7F800000,
}
_DENSE = 0.9  # the share of a trained row that is not zero, at least
_TELLING_ZEROS = 8  # so many in a row do not happen by chance among dense values
_OUTPUTS = ("o_proj.weight", "down_proj.weight")
_CHUNK_BYTES = 1 << 18  # small enough to stay in the processor's cache


def check_values(name: str, stored: StoredTensor, values: Tensor) -> None:
    """`values` are what this rank has just read, so nothing is read twice."""
    words = _words(values)
    if values.is_floating_point() and not _all_finite(words, _LEAST_NOT_FINITE[values.dtype]):
        raise StartupError(f"The tensor {name} in {stored.place.path} has values that are NaN or infinite.")
    if words.ndim == 1 and name.endswith("norm.weight") and not words.any():
        _refuse_zeros(name, stored)
    if words.ndim == 2 and not name.endswith(SCALE_SUFFIX) and _has_hole(words):
        _refuse_zeros(name, stored)


def check_scales(name: str, stored: StoredTensor, weight: Weight) -> None:
    """A quantiser gives the scale zero only to a block of zeros."""
    assert weight.scales is not None
    scales, gain = _words(weight.scales), 1.0 if weight.gains is None else float(weight.gains[0])
    if math.isinf(gain) or (not gain and weight.levels().any()):  # one format stores its inverse
        raise StartupError(f"The matrix of {name} in {stored.place.path} has a global scale of zero.")
    if weight.packed is Code.E2M1 and scales.any():  # these scales are so narrow that some may underflow
        return
    if not scales.all() and replace(weight, scales=torch.from_numpy(scales == 0)).dense().any():
        _refuse_zeros(name, stored)


def check_file_ends(tensors: Mapping[str, StoredTensor], plain_tokens: int) -> None:
    """The first `plain_tokens` ids are those of ordinary text, whose rows cannot be padding."""
    places = {name: tensor.place for name, tensor in tensors.items()}
    written = {path: _end_of_data(path) for path in {place.path for place in places.values()}}
    covered = [name for name, place in places.items() if place.end > written[place.path]]
    for name in sorted(covered, key=lambda name: (places[name].path, places[name].start)):
        place = places[name]
        zero_bytes = place.end - max(written[place.path], place.start)
        zeros = zero_bytes * math.prod(place.shape) // (place.end - place.start)
        if not _may_end_in_zeros(name, tensors[name], zeros, plain_tokens):
            _refuse_zeros(name, tensors[name])


def _may_end_in_zeros(name: str, stored: StoredTensor, zeros: int, plain_tokens: int) -> bool:
    shape = stored.get_shape()
    if name.endswith("bias"):
        return True
    if len(shape) < 2:
        return zeros < min(_TELLING_ZEROS, math.prod(shape))
    rows, columns = shape
    kept = rows - zeros // columns
    if not kept:
        return any(output in name for output in _OUTPUTS)
    if kept < (min(plain_tokens, rows) if name in (EMBEDDING, HEAD) else rows // 2 + 1):
        return False
    return kept < 2 or not _breaks_off(*_words(stored.read((range(kept - 2, kept), range(columns)))))


def _end_of_data(path: Path) -> int:
    """Only zeros follow this offset."""
    with path.open("rb", buffering=0) as file:
        for end in range(path.stat().st_size, 0, -_CHUNK_BYTES):
            start = file.seek(max(end - _CHUNK_BYTES, 0))
            chunk = file.read(end - start)
            if chunk != bytes(len(chunk)):
                return start + len(chunk.rstrip(b"\0"))
    return 0


def _all_finite(words: Words, least_not_finite: int) -> bool:
    """Integer maxima run at the speed of memory. Read as signed, the largest is a positive value's."""
    flat, sign, step = words.reshape(-1), 1 << 8 * words.itemsize - 1, _CHUNK_BYTES // words.itemsize
    signed = flat.view(f"i{words.itemsize}")
    return all(
        flat[start : start + step].max() < sign + least_not_finite
        and signed[start : start + step].max() < least_not_finite
        for start in range(0, len(flat), step)
    )


def _has_hole(words: Words) -> bool:
    """Whether rows of zeros begin or end in the middle of a row, as a missing range of a file does."""
    if not words.size or (words[:, 0] | words[:, -1]).all():
        return False
    blank = np.logical_not(words.any(axis=1))
    return any(
        _breaks_off(rows[edge], rows[edge + 1])
        for rows, is_blank in ((words, blank), (words[::-1, ::-1], blank[::-1]))
        for edge in np.flatnonzero(is_blank[2:] & ~is_blank[1:-1])
    )


def _breaks_off(previous: Words, row: Words) -> bool:
    """Whether `row` is dense up to a point and zero from there, where the previous row goes on."""
    length = len(np.trim_zeros(row, "b"))
    missing = len(row) - length
    return bool(
        missing >= _TELLING_ZEROS
        and np.count_nonzero(row) > _DENSE * length
        and np.count_nonzero(previous[length:]) > _DENSE * missing
    )


def _words(values: Tensor) -> Words:
    words: Words = values.view(torch.uint8).numpy().view(f"u{values.dtype.itemsize}")
    return words


def _refuse_zeros(name: str, stored: StoredTensor) -> NoReturn:
    raise StartupError(
        f"The tensor {name} in {stored.place.path} has zeros in place of its values, as when a download or "
        "a copy has stopped; fetch that file again."
    )
