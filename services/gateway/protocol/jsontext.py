"""JSON as clients really write it: with integers of any size, and with half an emoji."""

import re
from typing import Any

import numpy as np
import orjson
import pydantic_core

Json = dict[str, Any]

CONTAINER_WEIGHT = 8  # an array or object takes about as much memory as this many numbers
_SCANNED_BYTES = 1 << 20

# Escaped backslashes and whole pairs are matched only so that the scan steps over them.
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.I)


def parse_json(data: bytes) -> Any:
    """An unpaired surrogate escape becomes U+FFFD. Raises ValueError."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        mended = _ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def dump_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # an integer beyond 64 bits
        return pydantic_core.to_json(value, inf_nan_mode="null")


def has_more_values(data: bytes, limit: int) -> bool:
    """Counts without parsing: the values that follow a comma, and the weighted arrays and objects."""
    if _weigh(data) <= limit:  # even with what is inside strings
        return False
    plain, weight, in_string = data.replace(b"\\\\", b"").replace(b'\\"', b""), 0, False
    for start in range(0, len(plain), _SCANNED_BYTES):
        part = np.frombuffer(plain[start : start + _SCANNED_BYTES], np.uint8)
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        weight, in_string = weight + _weigh(part[~quoted].tobytes()), quoted[-1]
        if weight > limit:
            return True
    return False


def _weigh(data: bytes) -> int:
    return data.count(b",") + CONTAINER_WEIGHT * (data.count(b"[") + data.count(b"{"))


def nests_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return False
    return True
