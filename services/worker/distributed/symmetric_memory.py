"""Small all-reduces in which each GPU reads its peers' memory, if that agrees with NCCL at start-up."""

import logging
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory  # documented under this name

from fourstroke.worker.distributed.collectives import TorchCollectives
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator

log = logging.getLogger(__name__)

MOST_BYTES = 256 << 10  # each rank reads every other's whole tensor, so larger sums are left to NCCL
ALIGNMENT = 16
CHECKED_BYTES = (ALIGNMENT, 12 << 10, MOST_BYTES, 12 << 10)  # the last would show stale values


class SymmetricBuffer:
    """Memory that all ranks of a group can read."""

    def __init__(self, group: dist.ProcessGroup, dtype: torch.dtype, place: torch.device) -> None:
        self.group = group
        self.dtype = dtype
        self.place = place

    def allocate(self) -> None:
        size = MOST_BYTES // self.dtype.itemsize
        self._values = _symmetric_memory.empty(size, dtype=self.dtype, device=self.place)

    def share(self) -> None:
        """All ranks call this together."""
        _symmetric_memory.rendezvous(self._values, self.group)

    def all_reduce(self, flat: Tensor) -> None:
        own = self._values[: len(flat)].copy_(flat)
        torch.ops.symm_mem.one_shot_all_reduce_out(own, "sum", self.group.group_name, flat)


class SymmetricCollectives(TorchCollectives):
    def __init__(self, buffer: SymmetricBuffer) -> None:
        super().__init__(buffer.group)
        self._buffer = buffer

    def all_reduce(self, x: Tensor) -> None:
        """The choice rests on nothing that differs between ranks."""
        aligned = x.nbytes % ALIGNMENT == x.storage_offset() * x.itemsize % ALIGNMENT == 0
        if aligned and x.dtype == self._buffer.dtype and 0 < x.nbytes <= MOST_BYTES:
            self._buffer.all_reduce(x.view(-1))
        else:
            super().all_reduce(x)


def try_symmetric_memory(
    group: GroupCoordinator, everyone: GroupCoordinator, buffer: SymmetricBuffer
) -> GroupCoordinator:
    """Gives `group` with symmetric memory, or as it was if any rank of `everyone` meets a fault."""
    checks: list[Callable[[], None]] = [
        partial(_check, group, buffer, size, seed) for seed, size in enumerate(CHECKED_BYTES)
    ]
    for stage in [buffer.allocate, buffer.share, *checks]:
        if failed := _failing_ranks(stage, everyone):
            if everyone.rank_in_group == failed[0][0]:
                log.warning("All-reduces stay on NCCL, as symmetric memory fails on rank %d: %s", *failed[0])
            return group
    log.info("All-reduces of up to %d KiB use symmetric memory", MOST_BYTES >> 10)
    return GroupCoordinator(group.rank_in_group, group.world_size, SymmetricCollectives(buffer))


def _failing_ranks(stage: Callable[[], None], everyone: GroupCoordinator) -> list[tuple[int, str]]:
    """Ranks agree after each stage, or one would wait in the next for another that has given up.

    Each rank knows only its own reason.
    """
    reason = ""
    try:
        stage()
    except (RuntimeError, AttributeError) as error:  # the latter if this build of torch lacks the operation
        reason = str(error).partition("\n")[0] or repr(error)
    return [(rank, reason) for rank, (failed,) in enumerate(everyone.compare(bool(reason))) if failed]


def _check(group: GroupCoordinator, buffer: SymmetricBuffer, size: int, seed: int) -> None:
    """Sums of small whole numbers are exact in any order. Other sums need only be alike on all ranks."""
    generator = torch.Generator().manual_seed(seed * group.world_size + group.rank_in_group)
    noise = torch.randn(size // buffer.dtype.itemsize, generator=generator).to(buffer.place, buffer.dtype)
    whole = noise.mul(2).round().clamp(-3, 3)
    expected = group.all_reduce(whole.clone())
    try:
        buffer.all_reduce(whole)
        buffer.all_reduce(noise)
    finally:
        every = group.all_gather(noise)  # the other ranks wait here, whatever befell this one
    if not torch.equal(whole, expected):
        raise RuntimeError(f"a sum of {size} bytes differs from NCCL's")
    if not (every == noise).all():
        raise RuntimeError(f"the ranks round a sum of {size} bytes differently")
