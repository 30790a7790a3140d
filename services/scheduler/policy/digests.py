"""A full block is known by a digest of the salt and of all tokens that its contents depend on."""

import hashlib
from array import array
from typing import NamedTuple
from weakref import WeakValueDictionary

from fourstroke.common.tokens import pack_ids

DIGEST_BYTES = 16
LEAST_SHARED_BLOCKS = 64  # a shorter prompt is hashed as quickly as it is looked up
_BLOCKS, _SALTS = (hashlib.blake2b(digest_size=DIGEST_BYTES, person=person) for person in (b"", b"salt"))


class BlockShape(NamedTuple):
    size: int
    overlap: int = 0  # later tokens that a block's contents depend on


class Digests(list[bytes]):
    """One for each full block of a log."""


# By salt, shape and a prompt's hash: the digests of a living log that begins with that prompt.
_BY_PROMPT = WeakValueDictionary[tuple[str, BlockShape, bytes], Digests]()


def first_digests(salt: str, shape: BlockShape, prompt: "array[int]") -> Digests:
    """The choices of a request hash their prompt's blocks once, and keep one copy of each digest."""
    digests, full = Digests(), (len(prompt) - shape.overlap) // shape.size
    if full >= LEAST_SHARED_BLOCKS:
        digests += _BY_PROMPT.setdefault((salt, shape, hashlib.sha256(prompt).digest()), digests)[:full]
    return digests


def extend_digests(digests: list[bytes], salt: str, shape: BlockShape, tokens: "array[int]") -> None:
    size, overlap = shape
    missing = (len(tokens) - overlap) // size - len(digests)
    parent = digests[-1] if digests else _digest(salt.encode(), _SALTS)
    data = pack_ids(tokens[len(digests) * size :])
    for offset in range(0, 4 * size * missing, 4 * size):
        parent = _digest(parent + data[offset : offset + 4 * (size + overlap)], _BLOCKS)
        digests.append(parent)


def _digest(data: bytes, blank: hashlib.blake2b) -> bytes:
    hasher = blank.copy()  # faster than making one
    hasher.update(data)
    return hasher.digest()
