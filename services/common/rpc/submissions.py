"""A large submission travels in parts, because reading a message takes several times its size."""

from collections.abc import Iterable

from fourstroke.common.rpc.link import Outbox
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.scheduler_pb2 import SubmitRequest

PART_BYTES = 2 << 20


def send_submission(outbox: Outbox[SubmitRequest], requests: Iterable[Request]) -> None:
    parts: list[list[Request]] = []
    sizes: list[int] = []
    for request in requests:
        if not parts or sizes[-1] >= PART_BYTES:
            parts.append([])
            sizes.append(0)
        parts[-1].append(request)
        sizes[-1] += request.ByteSize()
    for part, size in zip(parts, sizes, strict=True):
        outbox.with_room(size).submissions.add(requests=part, continued=part is not parts[-1])
