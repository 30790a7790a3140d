"""Which detok follows which request."""

from collections.abc import Iterable

from fourstroke.common.rpc.link import Outbox
from fourstroke.v1.request_pb2 import Progress
from fourstroke.v1.scheduler_pb2 import FollowResponse

Reader = Outbox[FollowResponse]


class Readers:
    def __init__(self) -> None:
        self._of: dict[str, list[Reader]] = {}

    def follow(self, reader: Reader, request_id: str) -> None:
        if reader not in (readers := self._of.setdefault(request_id, [])):
            readers.append(reader)

    def unfollow(self, reader: Reader, request_id: str) -> None:
        if reader in (readers := self._of.get(request_id, [])):
            readers.remove(reader)
            if not readers:
                del self._of[request_id]

    def drop(self, reader: Reader) -> None:
        for request_id in list(self._of):
            self.unfollow(reader, request_id)

    def publish(self, stretches: Iterable[Progress]) -> None:
        for progress in stretches:
            for reader in self._of.get(progress.id, ()):
                reader.next.progress.append(progress)
