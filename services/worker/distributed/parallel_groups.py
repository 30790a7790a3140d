"""The process groups that one rank belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.distributed.collectives import Collectives
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator

# The process group of these ranks, for tensors on a GPU or on the host.
Connect = Callable[[range, bool], Collectives]


def group_of(rank: int, size: int, stride: int) -> range:
    """The `size` ranks, `stride` apart, that `rank` is one of."""
    first = rank - rank // stride % size * stride
    return range(first, first + size * stride, stride)


@dataclass(frozen=True)
class ParallelGroups:
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    rank: int = 0
    tp: GroupCoordinator = field(default_factory=GroupCoordinator)
    dcp: GroupCoordinator = field(default_factory=GroupCoordinator)
    dp: GroupCoordinator = field(default_factory=GroupCoordinator)
    pp: GroupCoordinator = field(default_factory=GroupCoordinator)
    dp_cpu: GroupCoordinator = field(default_factory=GroupCoordinator)
    world_cpu: GroupCoordinator = field(default_factory=GroupCoordinator)

    @classmethod
    def of(
        cls, parallel: ParallelConfig, rank: int, connect: Connect | None = None, on_gpu: bool = False
    ) -> "ParallelGroups":
        """All ranks call this together. Without `connect` there are no others, as on the meta device."""

        def group(size: int, stride: int, on_gpu: bool) -> GroupCoordinator:
            members = group_of(rank, size, stride)
            collectives = connect(members, on_gpu) if connect and size > 1 else None
            return GroupCoordinator(members.index(rank), size, collectives)

        return cls(
            parallel,
            rank,
            tp=group(parallel.tensor, 1, on_gpu),
            dcp=group(parallel.context, 1, on_gpu),
            dp=group(parallel.data, parallel.tensor, on_gpu),
            pp=group(parallel.pipeline, parallel.stage_ranks, on_gpu),
            dp_cpu=group(parallel.data, parallel.tensor, False),
            world_cpu=group(parallel.ranks, 1, False),
        )

    def warm_up(self, place: torch.device) -> None:
        """NCCL connects at a group's first collective, and at the first send between two ranks."""
        token = torch.zeros(1, device=place)
        for group in (self.tp, self.dcp, self.dp):
            group.all_reduce(token)
        if self.pp.rank_in_group > 0:
            self.pp.recv(token)
        if self.pp.rank_in_group < self.pp.world_size - 1:
            self.pp.send(token)
        token.item()  # waits for the device, so that a hang shows here

    def shard(self, config: ModelConfig) -> ShardSpec:
        return ShardSpec(config, self.parallel, self.rank)


ALONE = ParallelGroups()
