"""The keys in Redis and their contents. docs/reliability.md describes them for operators."""

import struct
from collections.abc import Mapping

from fourstroke.scheduler.policy.journal import BlockNote, Notes
from fourstroke.scheduler.policy.sequence import DIGEST_BYTES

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


def pack_notes(notes: Notes) -> list[bytes | int]:
    """As the arguments of HSET."""
    return [part for block, digest, step, depth in notes for part in (block, _NOTE.pack(digest, step, depth))]


def unpack_notes(stored: Mapping[bytes, bytes]) -> list[BlockNote]:
    return [BlockNote(int(block), *_NOTE.unpack(note)) for block, note in stored.items()]
