"""Collectives among some ranks. None of them makes the host wait for a GPU, so graphs can hold them."""

from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

A = TypeVar("A")  # the array type of a set of kernels


def as_tensor(array: A) -> Tensor:
    """Views any kernel set's array as a tensor, sharing its memory."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else cast(Tensor, array)


def like(specimen: A, tensor: Tensor) -> A:
    """Undoes `as_tensor`, giving the kind of array that `specimen` is."""
    return cast(A, tensor.numpy() if isinstance(specimen, np.ndarray) else tensor)


class GroupCoordinator:
    def __init__(self, rank_in_group: int = 0, world_size: int = 1, wire: Any = None) -> None:
        """`wire` is a gloo or NCCL process group. Without one, results have only the right shapes."""
        self.rank_in_group = rank_in_group
        self.world_size = world_size
        self._wire = wire

    def all_reduce(self, x: A) -> A:
        """Sums `x` over the ranks, in place."""
        if self._wire is not None:
            self._wire.allreduce([as_tensor(x)]).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Gives every rank's `x`, as [world_size, ...]."""
        every = x.new_empty(self.world_size, *x.shape)
        if self._wire is not None:
            self._wire._allgather_base(every.view(-1), x.contiguous().view(-1)).wait()
        return every

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums x [world_size, ...] over the ranks, and gives the part that is meant for this one."""
        own = x.new_empty(x.shape[1:])
        if self._wire is not None:
            self._wire._reduce_scatter_base(own.view(-1), x.contiguous().view(-1)).wait()
        return own

    def all_to_all(self, x: Tensor) -> Tensor:
        """Gives part r of x [world_size, ...] to rank r, and returns what each rank gave this one."""
        received = x.new_empty(x.shape)
        if self._wire is not None:
            self._wire.alltoall_base(received, x.contiguous(), [], []).wait()
        return received

    def send(self, x: Tensor) -> None:
        """Sends `x` to the next rank."""
        if self._wire is not None:
            self._wire.send([x], self.rank_in_group + 1, 0).wait()

    def recv(self, x: Tensor) -> Tensor:
        """Receives from the previous rank, into `x`."""
        if self._wire is not None:
            self._wire.recv([x], self.rank_in_group - 1, 0).wait()
        return x

    def compare(self, *numbers: int) -> list[tuple[int, ...]]:
        """Gives each rank's numbers, once all have given theirs. The group must be on the host."""
        if self._wire is None:
            return [numbers]
        return [tuple(row) for row in self.all_gather(torch.from_numpy(np.array(numbers, np.int64))).tolist()]
