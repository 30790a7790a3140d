"""The process groups that one rank belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator

# The process group of these ranks, for tensors on a GPU or on the host.
Connect = Callable[[range, bool], Any]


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
            own = rank // stride % size
            members = range(rank - own * stride, rank + (size - own) * stride, stride)
            return GroupCoordinator(own, size, connect(members, on_gpu) if connect and size > 1 else None)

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

    def shard(self, config: ModelConfig) -> ShardSpec:
        return ShardSpec(config, self.parallel, self.rank)


ALONE = ParallelGroups()
