"""JSON as clients really write it: with integers of any size, and with half an emoji."""

import re
from collections.abc import Iterator
from typing import Any

import orjson
import pydantic_core

Json = dict[str, Any]

# Parsed, checked and translated, an array or object takes about as much memory as this many numbers.
CONTAINER_WEIGHT = 24
KEY_WEIGHT = 7
_SCANNED_BYTES = 1 << 20

# Escaped backslashes and whole pairs are matched only so that the scan steps over them.
_ESCAPE = re.compile(
    rb"\\(?:\\(?:\\\\){0,4096}|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|u(d[89a-f][0-9a-f]{2}))", re.I
)


def parse_json(data: bytes) -> Any:
    """An unpaired surrogate escape becomes U+FFFD. Raises ValueError."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        mended = bytearray(data)
        for escape in _ESCAPE.finditer(data):
            if escape[1]:
                mended[escape.start(1) : escape.end(1)] = b"fffd"
        return pydantic_core.from_json(mended, allow_inf_nan=False)


def dump_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # an integer beyond 64 bits
        return pydantic_core.to_json(value, inf_nan_mode="null")


def count_values(data: bytes, limit: int) -> int:
    """Without parsing: the values that follow a comma, and the weighted keys, arrays and objects.

    It stops soon after `limit`.
    """
    weight, in_string = 0, False
    for runs in _split_at_quotes(data):
        weight += _weigh(b"".join(runs[in_string::2]))
        in_string ^= len(runs) % 2 == 0
        if weight > limit:
            break
    return weight


def _split_at_quotes(data: bytes) -> Iterator[list[bytes]]:
    """A slice at a time, so that other threads get their turn. Escaped quotes and backslashes are gone."""
    escape = b""
    for start in range(0, len(data), _SCANNED_BYTES):
        plain = (escape + data[start : start + _SCANNED_BYTES]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" * plain.endswith(b"\\")
        yield plain.removesuffix(escape).split(b'"')


def _weigh(data: bytes) -> int:
    containers = data.count(b"[") + data.count(b"{")
    return data.count(b",") + KEY_WEIGHT * data.count(b":") + CONTAINER_WEIGHT * containers


def count_characters(value: Any) -> int:
    """In all its strings and keys."""
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(count_characters, value.values()))
    if isinstance(value, list):
        return sum(map(count_characters, value))
    return len(value) if isinstance(value, str) else 0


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
