"""What a new leader makes of the record in Redis. It drops what is damaged: gateways bring that back."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

from google.protobuf.message import DecodeError

from fourstroke.common.tokens import unpack_ids
from fourstroke.scheduler.store import layout
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.v1.record_pb2 import Record


class StoredRequest(NamedTuple):
    record: Record
    lane: str | None
    blocks: list[int]


@dataclass(frozen=True)
class Stored:
    identity: Identity
    requests: list[StoredRequest]  # in order of arrival
    culprits: dict[bytes, float]


def read_identity(stored: bytes) -> Identity:
    try:
        return Identity.FromString(stored)
    except DecodeError:
        return Identity()


def read_request(name: bytes, fragments: bytes, lane: bytes | None, table: bytes) -> StoredRequest | None:
    try:
        record = Record.FromString(fragments)
    except DecodeError:
        return None
    if record.request.id.encode() != name or not layout.is_whole(record, fragments) or not _can_go_on(record):
        return None
    checked = record.HasField("checksum")
    if lane is None or len(table) % 4 or (checked and record.blocks_checksum != zlib.crc32(lane + table)):
        return StoredRequest(record, None, [])
    return StoredRequest(record, lane.decode(errors="replace"), list(unpack_ids(table)))


def _can_go_on(record: Record) -> bool:
    """A record with no checksum must at least be one that a scheduler could have written."""
    request, log = record.request, record.log
    prompt_bytes, left = len(request.prompt), request.max_tokens - len(log.tokens)
    in_bounds = left > 0 or (left == 0 and bool(log.finish or not log.tokens))
    return prompt_bytes > 0 and not prompt_bytes % 4 and in_bounds and max(log.tokens, default=0) < 1 << 31
