"""A set of tokens as one bit for each, in llguidance's layout."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint8]  # token t is allowed if bit t % 8 of byte t // 8 is set


def pack_mask(allowed: NDArray[np.bool_], width: int) -> Mask:
    """`width` is in bytes."""
    packed = np.packbits(allowed, bitorder="little")
    return np.pad(packed, (0, width - len(packed)))


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def set_bits(mask: Mask, tokens: Iterable[int], allowed: bool) -> None:
    for token in tokens:
        bit = 1 << token % 8
        mask[token // 8] = mask[token // 8] | bit if allowed else mask[token // 8] & (0xFF ^ bit)


def keep_only(mask: Mask, tokens: Sequence[int]) -> None:
    kept = [token for token in tokens if allows(mask, token)]
    mask.fill(0)
    set_bits(mask, kept, True)
