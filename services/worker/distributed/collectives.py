"""What carries a group's tensors: torch.distributed, or something that stands in for it."""

from typing import Protocol

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renames these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Collectives(Protocol):
    """Tensors are contiguous, results are written in place, and ranks are numbered within the group."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, every: Tensor, own: Tensor) -> None:
        """Both are flat."""

    def reduce_scatter(self, own: Tensor, every: Tensor) -> None:
        """Both are flat."""

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Both are [ranks, ...]."""

    def send(self, x: Tensor, target: int) -> None: ...

    def recv(self, x: Tensor, source: int) -> None: ...


class TorchCollectives(Collectives):
    """Runs over a gloo or NCCL process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x, group=self.group)

    def all_gather(self, every: Tensor, own: Tensor) -> None:
        _all_gather(every, own, group=self.group)

    def reduce_scatter(self, own: Tensor, every: Tensor) -> None:
        _reduce_scatter(own, every, group=self.group)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        dist.all_to_all_single(received, sent, group=self.group)

    def send(self, x: Tensor, target: int) -> None:
        dist.send(x, group=self.group, group_dst=target)

    def recv(self, x: Tensor, source: int) -> None:
        work = dist.irecv(x, group=self.group, group_src=source)
        assert work is not None
        work.wait()
