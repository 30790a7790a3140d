"""Stands in for the other ranks, so that one rank of any layout can run alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.distributed.parallel_groups import ParallelGroups


class Loopback:
    """A process group whose other ranks send values like this rank's own."""

    def __init__(self, size: int, at_collective: Callable[[], None]) -> None:
        self._size = size
        self._at_collective = at_collective

    def wait(self) -> None:
        """It is also the handle of its own work, which is always done."""

    def allreduce(self, tensors: list[Tensor]) -> "Loopback":
        self._at_collective()
        return self

    def _allgather_base(self, every: Tensor, own: Tensor) -> "Loopback":
        self._at_collective()
        if not own.is_meta:
            if own.is_floating_point() and len(own) > self._size:
                # Each copy is shifted by one place, or all would choose the same experts.
                own = torch.cat([own, own[: self._size - 1]]).unfold(0, len(own), 1)
            elif own.dtype == torch.int32:  # later rows' top-k indices would have no padding
                own = own.clamp(min=0)
            every.view(self._size, -1).copy_(own)
        return self

    def _reduce_scatter_base(self, own: Tensor, every: Tensor) -> "Loopback":
        self._at_collective()
        if not own.is_meta:
            own.copy_(every[: len(own)])
        return self

    def alltoall_base(self, received: Tensor, sent: Tensor, *sizes: object) -> "Loopback":
        return self._reduce_scatter_base(received, sent)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> "Loopback":
        """Gives a random residual stream, and top-k indices of the first positions."""
        self._at_collective()
        for tensor in (tensor for tensor in tensors if not tensor.is_meta):
            if tensor.is_floating_point():
                tensor.normal_()
            else:
                tensor.copy_(torch.arange(tensor.shape[1], device=tensor.device))
        return self


def lone_rank(parallel: ParallelConfig, at_collective: Callable[[], None] = lambda: None) -> ParallelGroups:
    """The first rank of the last stage, which also samples and drafts. The host's collectives don't count."""

    def connect(members: range, on_gpu: bool) -> Loopback:
        return Loopback(len(members), at_collective if on_gpu else lambda: None)

    return ParallelGroups.of(parallel, parallel.ranks - parallel.stage_ranks, connect, on_gpu=True)
