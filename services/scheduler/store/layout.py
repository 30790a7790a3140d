"""The keys in Redis and their contents. docs/internals/redis.md describes them."""

import struct
import zlib
from collections.abc import Mapping

from fourstroke.scheduler.policy.digests import DIGEST_BYTES
from fourstroke.scheduler.policy.journal import BlockNote, Notes
from fourstroke.v1.record_pb2 import Record

VERSION = 1
LIFE_MS = 50_000  # of every key, unless the leader renews it: prompts must be gone within a minute
TIER_LIFE_MS = 3_600_000  # but a tier's record has only digests, and waits while a worker loads its weights

META = "fourstroke:meta"  # hash: layout, identity, fence, commit
LEASE = "fourstroke:lease"  # the leader's fence
QUEUE = "fourstroke:queue"  # sorted set: request ids by arrival
RUNNING = "fourstroke:running"  # hash: request id to lane; the others in the queue wait or have finished
CULPRITS = "fourstroke:culprits"  # sorted set: digests of requests that crashed workers, by expiry
REQUEST = "fourstroke:request:"  # + id: a Record, grown by appending
BLOCKS = "fourstroke:blocks:"  # + id: the block table, as little-endian int32
CACHED = "fourstroke:cached:"  # + lane: hash of block number to note
TIER = "fourstroke:tier:"  # + tier and pool: a note for each entry in host memory, end to end

_NOTE = struct.Struct(f"<{DIGEST_BYTES}sQI")
# A note's last word has this flag, 19 bits of depth and 12 of a checksum. Older notes have only a depth.
_CHECKED, _MOST_DEPTH, _CHECK_BITS = 1 << 31, (1 << 19) - 1, 12
_PLACE = struct.Struct("<qQ")
# A Record with only a checksum, which struct writes many times faster than protobuf.
_SEAL, _SEAL_TAG = struct.Struct("<BI"), Record(checksum=0).SerializeToString()[0]


def pack_notes(notes: Notes) -> list[bytes | int]:
    """As the arguments of HSET."""
    arguments: list[bytes | int] = []
    for block, digest, step, depth in notes:
        order = _CHECKED | min(depth, _MOST_DEPTH) << _CHECK_BITS | _check(block, digest, step)
        arguments += block, _NOTE.pack(digest, step, order)
    return arguments


def unpack_notes(stored: Mapping[bytes, bytes]) -> list[BlockNote]:
    """Without the damaged ones."""
    notes = []
    for name, note in stored.items():
        if name.isdigit() and len(name) < 10 and name == b"%d" % int(name) and len(note) == _NOTE.size:
            block, (digest, step, order) = int(name), _NOTE.unpack(note)
            if order < _CHECKED:
                notes.append(BlockNote(block, digest, step, order))
            elif order % (1 << _CHECK_BITS) == _check(block, digest, step):
                notes.append(BlockNote(block, digest, step, order >> _CHECK_BITS & _MOST_DEPTH))
    return notes


def seal(fragment: bytes, checksum: int) -> tuple[bytes, int]:
    """A fragment as it is appended to a record with this `checksum`, and the checksum of both."""
    checksum = zlib.crc32(fragment, checksum)
    ending = _SEAL.pack(_SEAL_TAG, checksum)
    return fragment + ending, zlib.crc32(ending, checksum)


def is_whole(record: Record, stored: bytes) -> bool:
    """Whether the bytes that it was parsed from are those that were written, as far as it can tell."""
    return not record.HasField("checksum") or record.checksum == zlib.crc32(memoryview(stored)[: -_SEAL.size])


def _check(block: int, digest: bytes, step: int) -> int:
    return zlib.crc32(digest + _PLACE.pack(block, step)) % (1 << _CHECK_BITS)
