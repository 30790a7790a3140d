"""Carries each step from rank 0 to all other ranks, in one broadcast that rank 0 does not wait for."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch.distributed as dist

from fourstroke.v1.worker_pb2 import Batch, RunRequest
from fourstroke.worker.distributed.framing import read_message, split_message


class StepBroadcast:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """`group` is a gloo group of all ranks, which nothing else may use."""
        self._broadcast = partial(dist.broadcast, group=group, group_src=0)

    def write(self, batches: Sequence[Batch]) -> None:
        """Takes a batch for each DP rank. A lost rank is not noticed here, but by the links."""
        for part in split_message(RunRequest(batches=batches).SerializeToString()):
            self._broadcast(part, async_op=True)

    def read(self, dp_rank: int) -> Iterator[Batch]:
        """Ends when a rank has gone."""
        while (body := read_message(self._broadcast)) is not None:
            yield RunRequest.FromString(body).batches[dp_rank]
