"""What one rank holds of a model. The loader, the layers and the memory plan all ask here. Needs no torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig

TensorSlice = tuple[range, ...]  # of each dimension of a tensor


class Part(NamedTuple):
    number: int
    of: int

    def cut(self, size: int) -> range:
        """Parts differ by one at most, and none is larger than the first."""
        return range(-(-size * self.number // self.of), -(-size * (self.number + 1) // self.of))


WHOLE = Part(0, 1)


@dataclass(frozen=True)
class ShardSpec:
    config: ModelConfig
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    rank: int = 0

    @cached_property
    def stage(self) -> Part:
        return Part(self.parallel.place(self.rank).stage, self.parallel.pipeline)

    @property
    def is_first(self) -> bool:
        return self.stage.number == 0

    @property
    def is_last(self) -> bool:
        return self.stage.number == self.stage.of - 1

    @cached_property
    def main_layers(self) -> range:
        return self.stage.cut(self.config.main_layers)

    @cached_property
    def layers(self) -> range:
        """The draft layer is on the last stage."""
        return range(self.main_layers.start, self.config.layers if self.is_last else self.main_layers.stop)

    @property
    def embeds(self) -> bool:
        return self.is_first or (self.is_last and (self.config.drafting or self.config.tied_embeddings))

    @cached_property
    def channels(self) -> Part:
        """This rank holds this part of the heads, of a dense MLP and of the vocabulary."""
        return Part(self.parallel.place(self.rank).tp_rank, self.parallel.tensor)

    @cached_property
    def attended_heads(self) -> Part:
        """Each DCP rank attends over its part of the cache with the heads of the whole DCP group."""
        return Part(self.channels.number // self.parallel.context, self.channels.of // self.parallel.context)

    @cached_property
    def key_heads(self) -> Part:
        """This rank holds this part of the key heads. If ranks outnumber them, neighbours hold the same."""
        assert isinstance(self.config.attention, GroupedConfig)
        parts = min(self.config.attention.kv_heads, self.channels.of)
        return Part(self.channels.number * parts // self.channels.of, parts)

    def cache_twins(self, ranks: range) -> list[int]:
        """Those of these ranks whose caches hold the same as this one's."""
        return [rank for rank in ranks if replace(self, rank=rank)._cache_part == self._cache_part]

    @property
    def _cache_part(self) -> tuple[int, int, int]:
        stage, dp_rank, tp_rank = self.parallel.place(self.rank)
        grouped = isinstance(self.config.attention, GroupedConfig)
        return stage, dp_rank, self.key_heads.number if grouped else tp_rank % self.parallel.context

    @property
    def adds_output_bias(self) -> bool:
        """The ranks' outputs are summed, so only one may."""
        return self.channels.number == 0

    @cached_property
    def experts(self) -> range:
        part = self._of_stage if self.parallel.expert_parallel else WHOLE
        return part.cut(self.config.experts.count if self.config.experts else 0)

    @cached_property
    def expert_channels(self) -> Part:
        return WHOLE if self.parallel.expert_parallel else self._of_stage

    @cached_property
    def own_config(self) -> ModelConfig:
        """This config has the heads and the experts' width that this rank's kernels see."""
        attention, experts = self.config.attention, self.config.experts
        attention = replace(attention, heads=attention.heads // self.attended_heads.of)
        if isinstance(attention, GroupedConfig):
            attention = replace(attention, kv_heads=attention.kv_heads // self.key_heads.of)
        if experts:
            experts = replace(experts, width=len(self.expert_channels.cut(experts.width)))
        return replace(self.config, attention=attention, experts=experts)

    def cut(self, name: str, shape: tuple[int, ...]) -> TensorSlice | None:
        """What this rank reads of a checkpoint's tensor, if anything."""
        path = name.split(".")
        if not self._holds(path):
            return None
        cut = [range(size) for size in shape]
        part, axis = self._split(path)
        if axis < len(shape):
            cut[axis] = part.cut(shape[axis])
        return tuple(cut)

    @cached_property
    def _of_stage(self) -> Part:
        return Part(self.rank % self.parallel.stage_ranks, self.parallel.stage_ranks)

    def _holds(self, path: list[str]) -> bool:
        if path[-2:] == ["o_proj", "bias"] and not self.adds_output_bias:
            return False
        if path[1] == "layers":
            return int(path[2]) in self.layers and (path[4] != "experts" or int(path[5]) in self.experts)
        return self.embeds if path[1] == "embed_tokens" else self.is_last

    def _split(self, path: list[str]) -> tuple[Part, int]:
        """A module that widens is cut by its outputs, and the one that narrows again by its inputs."""
        channels = self.expert_channels if "experts" in path else self.channels
        match path[-2]:
            case "embed_tokens" | "lm_head" | "q_proj" | "q_b_proj" | "gate_proj" | "up_proj":
                return channels, 0
            case "o_proj" | "down_proj":
                return channels, 1
            case "kv_b_proj":
                return self.attended_heads, 0
            case "k_proj" | "v_proj":
                return self.key_heads, 0
        return WHOLE, 0


def stage_shards(config: ModelConfig, parallel: ParallelConfig) -> list[ShardSpec]:
    """The fullest rank of each stage."""
    return [ShardSpec(config, parallel, rank) for rank in range(0, parallel.ranks, parallel.stage_ranks)]
