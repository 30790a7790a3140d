"""Stands in for the other ranks, so that one rank of any layout can run alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.distributed.collectives import Collectives
from fourstroke.worker.distributed.parallel_groups import ParallelGroups

AtCollective = Callable[[int], None]  # hears the bytes of the whole tensor, with all ranks' parts


class Loopback(Collectives):
    """A process group whose other ranks send values like this rank's own."""

    def __init__(self, size: int, at_collective: AtCollective) -> None:
        self._size = size
        self._at_collective = at_collective

    def all_reduce(self, x: Tensor) -> None:
        self._at_collective(x.nbytes)

    def all_gather(self, every: Tensor, own: Tensor) -> None:
        self._at_collective(every.nbytes)
        if not own.is_meta:
            if own.is_floating_point() and len(own) > self._size:
                # Each copy is shifted by one place, or all would choose the same experts.
                own = torch.cat([own, own[: self._size - 1]]).unfold(0, len(own), 1)
            elif own.dtype == torch.int32:  # later rows' top-k indices would have no padding
                own = own.clamp(min=0)
            every.view(self._size, -1).copy_(own)

    def reduce_scatter(self, own: Tensor, every: Tensor) -> None:
        self._at_collective(every.nbytes)
        if not own.is_meta:
            own.copy_(every[: len(own)])

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._at_collective(sent.nbytes)
        if not sent.is_meta:
            received.copy_(sent)

    def send(self, x: Tensor, target: int) -> None:
        self._at_collective(x.nbytes)

    def recv(self, x: Tensor, source: int) -> None:
        """Gives a random residual stream, and top-k indices of the first positions."""
        self._at_collective(x.nbytes)
        if x.is_meta:
            return
        if x.is_floating_point():
            x.normal_()
        else:
            x.copy_(torch.arange(x.shape[1], device=x.device))


def lone_rank(parallel: ParallelConfig, at_collective: AtCollective = lambda _: None) -> ParallelGroups:
    """The first rank of the last stage, which also samples and drafts. The host's collectives don't count."""

    def connect(members: range, on_gpu: bool) -> Loopback:
        return Loopback(len(members), at_collective if on_gpu else lambda _: None)

    return ParallelGroups.of(parallel, parallel.ranks - parallel.stage_ranks, connect, on_gpu=True)
