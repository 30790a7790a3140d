"""Token and block ids as they travel and are stored: little-endian int32."""

import sys
from array import array
from collections.abc import Iterable


def pack_ids(ids: Iterable[int]) -> bytes:
    packed = array("i", ids)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def unpack_ids(data: bytes) -> "array[int]":
    ids = array("i", data)
    if sys.byteorder == "big":
        ids.byteswap()
    return ids
