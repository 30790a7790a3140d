"""The least time that a card could take for a step: to read its bytes, or to make its products."""

import math
from typing import NamedTuple

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.held_weights import HeldWeights
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.tensors import Shapes
from fourstroke.worker.config.weight_formats.fp8 import BlockFp8


class Scene(NamedTuple):
    kind: str  # decode or prefill
    requests: int
    rows_each: int
    history: int  # of each request

    @property
    def rows(self) -> int:
        return self.requests * self.rows_each


class Peaks(NamedTuple):
    bytes: float  # per second, by copy
    operations: float  # per second, in BF16


class Cost(NamedTuple):
    bytes: float = 0
    operations: float = 0  # one in FP8 counts as half, on a card that has FP8


class StepLimit:
    """A step's least time on the hardware counts the main model only: drafting is left out."""

    def __init__(self, shard: ShardSpec, tensors: Shapes, formats: Formats, fp8: bool) -> None:
        self._shard = shard
        self._formats = formats
        self._fp8_cost = 0.5 if fp8 else 1.0
        config, held = shard.config, HeldWeights(shard.config)
        unread = (
            f"model.layers.{config.main_layers}.",
            *(() if config.tied_embeddings else ("model.embed",)),
        )
        weights: dict[str, list[Cost]] = {"dense": [], "routed": [], "head": []}
        for name, shape in tensors.items():
            if (cut := shard.cut(name, shape)) and not name.startswith(unread):
                values, size = math.prod(map(len, cut)), held.bytes(shard, name, shape, formats, on_gpu=True)
                kind = "routed" if ".experts." in name else "dense" if ".layers." in name else "head"
                in_fp8 = size < 2 * values and isinstance(held.gpu_format(name.rpartition(".")[0]), BlockFp8)
                weights[kind].append(Cost(size, 2 * values * (self._fp8_cost if in_fp8 else 1)))
        self._dense, self._routed, self._head = (_total(works) for works in weights.values())

    def seconds(self, scene: Scene, peaks: Peaks, all_rows: int) -> float:
        """`all_rows` counts those of every data-parallel rank, which all visit this one's experts."""
        sampled = scene.rows if scene.kind == "decode" else scene.requests
        work = _total(
            [
                Cost(self._dense.bytes, self._dense.operations * scene.rows),
                Cost(self._head.bytes, self._head.operations * sampled),
                self._experts(all_rows),
                *(self._attention(scene, layer) for layer in self._shard.main_layers),
            ]
        )
        return max(work.bytes / peaks.bytes, work.operations / peaks.operations)

    def _experts(self, rows: int) -> Cost:
        experts = self._shard.config.experts
        chance = experts.chosen / experts.count if experts else 0
        return Cost(self._routed.bytes * (1 - (1 - chance) ** rows), self._routed.operations * chance * rows)

    def _attention(self, scene: Scene, layer: int) -> Cost:
        """Every cache entry is read at most once, and each score is made the cheapest way."""
        config, formats, dcp_size = self._shard.own_config, self._formats, self._shard.parallel.context
        dims, indexer = config.attention, config.indexer
        length, mean = (
            (scene.history + scene.rows_each) / dcp_size,
            (scene.history + scene.rows_each / 2) / dcp_size,
        )
        seen = min(mean, indexer.top_k / dcp_size) if indexer else mean
        width = (
            2 * dims.dim
            if isinstance(dims, GroupedConfig)
            else dims.nope_dim + dims.rope_dim + dims.value_dim
        )
        read = scene.requests * min(length, scene.rows_each * seen) * formats.attention_bytes(dims)
        operations = 2 * scene.rows * seen * dims.heads * width
        if indexer and config.owns_indexer[layer] and length * dcp_size > indexer.top_k:
            read += scene.requests * length * formats.index_bytes(indexer)
            operations += 2 * scene.rows * mean * indexer.heads * indexer.dim * self._fp8_cost
        return Cost(read, operations)


def _total(works: list[Cost]) -> Cost:
    return Cost(sum(work.bytes for work in works), sum(work.operations for work in works))
