"""Which of several links to schedulers counts. Standbys are silent, but a deposed leader may not know yet."""

from typing import Generic

from fourstroke.common.rpc.link import M, Outbox


class LeaderLink(Generic[M]):
    def __init__(self) -> None:
        self.outbox: Outbox[M] | None = None
        self._fence = 0

    def adopt(self, outbox: Outbox[M], fence: int) -> bool:
        """Follow this link from now on, unless the present one has a fence as high."""
        if self.outbox is not None:
            if fence <= self._fence:
                return False
            self.outbox.close()
        self.outbox, self._fence = outbox, fence
        return True

    def drop(self, outbox: Outbox[M]) -> bool:
        """Close a link. True if it was the leader's."""
        outbox.close()
        if self.outbox is not outbox:
            return False
        self.outbox = None
        return True
