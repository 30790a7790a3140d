"""Collectives among some ranks. None of them makes the host wait for a GPU, so graphs can hold them."""

from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.distributed.collectives import Collectives

A = TypeVar("A")  # the array type of a set of kernels


def as_tensor(array: A) -> Tensor:
    """Views any kernel set's array as a tensor, sharing its memory."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else cast(Tensor, array)


def like(specimen: A, tensor: Tensor) -> A:
    """Undoes `as_tensor`, giving the kind of array that `specimen` is."""
    return cast(A, tensor.numpy() if isinstance(specimen, np.ndarray) else tensor)


class GroupCoordinator:
    def __init__(
        self, rank_in_group: int = 0, world_size: int = 1, collectives: Collectives | None = None
    ) -> None:
        """Without `collectives`, results have only the right shapes."""
        self.rank_in_group = rank_in_group
        self.world_size = world_size
        self.collectives = collectives

    def all_reduce(self, x: A) -> A:
        """Sums `x` over the ranks, in place."""
        if self.collectives is not None:
            self.collectives.all_reduce(as_tensor(x))
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Gives every rank's `x`, as [world_size, ...]."""
        every = x.new_empty(self.world_size, *x.shape)
        if self.collectives is not None:
            self.collectives.all_gather(every.view(-1), x.contiguous().view(-1))
        return every

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums x [world_size, ...] over the ranks, and gives the part that is meant for this one."""
        own = x.new_empty(x.shape[1:])
        if self.collectives is not None:
            self.collectives.reduce_scatter(own.view(-1), x.contiguous().view(-1))
        return own

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends each rank its part of x [world_size, ...], and gives the part that each has for this one."""
        received = x.new_empty(x.shape)
        if self.collectives is not None:
            self.collectives.all_to_all(received, x.contiguous())
        return received

    def send(self, x: Tensor) -> None:
        """Sends `x` to the next rank."""
        if self.collectives is not None:
            self.collectives.send(x, self.rank_in_group + 1)

    def recv(self, x: Tensor) -> Tensor:
        """Receives from the previous rank, into `x`."""
        if self.collectives is not None:
            self.collectives.recv(x, self.rank_in_group - 1)
        return x

    def compare(self, *numbers: int) -> list[tuple[int, ...]]:
        """Gives each rank's numbers, once all have given theirs. The group must be on the host."""
        if self.collectives is None:
            return [numbers]
        return [tuple(row) for row in self.all_gather(torch.from_numpy(np.array(numbers, np.int64))).tolist()]

    def barrier(self) -> None:
        """Waits for all ranks. The group must be on the host."""
        self.compare(0)
