"""How a worker group's ranks divide the work. Needs no torch."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.machines import NodeConfig, find_machine
from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.settings import StepSettings, WorkerSettings


class RankPosition(NamedTuple):
    """Ranks are numbered in this order, so that those which talk most are neighbours on one machine."""

    stage: int
    dp_rank: int
    tp_rank: int  # among the tensor-parallel ranks


@dataclass(frozen=True)
class ParallelConfig:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1  # each has a block pool, and attends over its own requests
    context: int = 1  # of the tensor-parallel ranks, this many share one cache
    expert_parallel: bool = False
    least_split_rows: int = StepSettings.sequence_parallel_rows
    # This one, if the flags name several. It is left out of what ranks compare.
    machine: NodeConfig | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, settings: StepSettings) -> "ParallelConfig":
        return cls(
            settings.tensor_parallel_size,
            settings.pipeline_parallel_size,
            settings.data_parallel_size,
            settings.decode_context_parallel_size,
            settings.enable_expert_parallel,
            settings.sequence_parallel_rows,
            find_machine(settings) if isinstance(settings, WorkerSettings) else None,
        )

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pipeline

    @property
    def stage_ranks(self) -> int:
        return self.tensor * self.data

    @property
    def local_ranks(self) -> int:
        """This machine runs all ranks, unless the flags or torchrun say otherwise."""
        if self.machine:
            return len(self.machine.ranks)
        return min(int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks)), self.ranks)

    def machine_of(self, own_rank: int) -> range:
        """The ranks on this process's machine."""
        if self.machine:
            return self.machine.ranks
        first = own_rank - int(os.environ.get("LOCAL_RANK", own_rank)) if self.ranks > 1 else 0
        return range(first, first + self.local_ranks)

    def place(self, rank: int) -> RankPosition:
        return RankPosition(rank // self.stage_ranks, rank // self.tensor % self.data, rank % self.tensor)

    def check(self, config: ModelConfig) -> None:
        for reason in self._objections(config):
            raise StartupError(f"{reason}.")

    def _objections(self, config: ModelConfig) -> Iterator[str]:
        tensor, experts = f"--tensor-parallel-size {self.tensor}", config.experts
        if config.attention.heads % self.tensor:
            yield f"{tensor} does not divide the model's {config.attention.heads} attention heads"
        if isinstance(config.attention, GroupedConfig):
            if (kv_heads := config.attention.kv_heads) % self.tensor and self.tensor % kv_heads:
                yield f"{tensor} is no divisor or multiple of the model's {kv_heads} key/value heads"
            if self.context > 1:
                yield "--decode-context-parallel-size needs latent attention, which this model lacks"
        if self.tensor % self.context:
            yield (
                f"--decode-context-parallel-size {self.context} does not divide {tensor}: "
                "the cache is striped over tensor-parallel ranks, and adds none"
            )
        if self.pipeline > config.main_layers:
            yield f"--pipeline-parallel-size {self.pipeline} exceeds the model's {config.main_layers} layers"
        widths = [config.vocab_size, config.mlp_width, experts.shared_width if experts else 0]
        if self.tensor > (narrowest := min(filter(None, widths))):
            yield f"{tensor} exceeds the {narrowest} channels of the model's narrowest matrix"
        sharers = f"{self.stage_ranks} ranks (--tensor-parallel-size times --data-parallel-size)"
        if experts is None:
            if self.expert_parallel:
                yield "--enable-expert-parallel needs a model with experts, and this one has none"
        elif self.expert_parallel and self.stage_ranks > experts.count:
            yield f"--enable-expert-parallel cannot share out {experts.count} experts among {sharers}"
        elif not self.expert_parallel and self.stage_ranks > experts.width:
            yield f"An expert's {experts.width} channels cannot be shared out among {sharers}"
