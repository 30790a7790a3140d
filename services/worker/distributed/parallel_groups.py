"""The teams that one rank belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.parallel import Layout
from fourstroke.worker.config.shard_spec import Share
from fourstroke.worker.distributed.group_coordinator import Team

# The process group of these ranks, for tensors on a GPU or on the host.
Connect = Callable[[range, bool], Any]


@dataclass(frozen=True)
class Peers:
    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    tensor: Team = field(default_factory=Team)
    context: Team = field(default_factory=Team)
    data: Team = field(default_factory=Team)
    pipeline: Team = field(default_factory=Team)
    data_on_host: Team = field(default_factory=Team)
    all_on_host: Team = field(default_factory=Team)

    @classmethod
    def of(cls, layout: Layout, rank: int, connect: Connect | None = None, on_gpu: bool = False) -> "Peers":
        """All ranks call this together. Without `connect` there are no others, as on the meta device."""

        def team(size: int, stride: int, on_gpu: bool) -> Team:
            own = rank // stride % size
            members = range(rank - own * stride, rank + (size - own) * stride, stride)
            return Team(own, size, connect(members, on_gpu) if connect and size > 1 else None)

        return cls(
            layout,
            rank,
            tensor=team(layout.tensor, 1, on_gpu),
            context=team(layout.context, 1, on_gpu),
            data=team(layout.data, layout.tensor, on_gpu),
            pipeline=team(layout.pipeline, layout.stage_ranks, on_gpu),
            data_on_host=team(layout.data, layout.tensor, False),
            all_on_host=team(layout.ranks, 1, False),
        )

    def share(self, config: ModelConfig) -> Share:
        return Share(config, self.layout, self.rank)


ALONE = Peers()
