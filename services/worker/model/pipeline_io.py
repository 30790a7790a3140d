"""Sends and receives between pipeline stages: the residual stream, and top-k indices still in use."""

from typing import Generic

import numpy as np
import torch

from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator, as_tensor, like
from fourstroke.worker.kernels.interface import A, ForwardBatch, Kernels
from fourstroke.worker.model.routed_experts import gather_choices, note_choices


class PipelineIO(Generic[A]):
    def __init__(self, shard: ShardSpec, kernels: Kernels[A], pp_group: GroupCoordinator) -> None:
        self._config = shard.config
        self._layers = shard.main_layers
        self._pp_group = pp_group
        self._activation = kernels.array(np.zeros(1, np.float32))

    def receive(self, rows: ForwardBatch[A]) -> tuple[A, A | None]:
        count, new = len(rows.positions), as_tensor(self._activation).new_empty
        if shape := self._choices_before(self._layers.start):
            note_choices(rows, self._pp_group.recv(new(count, *shape, dtype=torch.int32)))
        residual = like(self._activation, self._pp_group.recv(new(count, self._config.hidden_size)))
        if not (width := self._borrowed_topk(self._layers.start, rows)):
            return residual, None
        return residual, like(residual, self._pp_group.recv(new(count, width, dtype=torch.int32)))

    def send(self, residual: A, topk_indices: A | None, rows: ForwardBatch[A]) -> A:
        if self._choices_before(self._layers.stop):
            self._pp_group.send(gather_choices(rows))
        self._pp_group.send(as_tensor(residual))
        if self._borrowed_topk(self._layers.stop, rows):
            assert topk_indices is not None
            self._pp_group.send(as_tensor(topk_indices))
        return residual

    def _choices_before(self, layer: int) -> tuple[int, int] | None:
        """The shape of the chosen experts that a row brings to the first layer of a stage, if any."""
        config = self._config
        if config.returns_experts and config.experts and (layers := sum(config.has_experts[:layer])):
            return layers, config.experts.chosen
        return None

    def _borrowed_topk(self, layer: int, rows: ForwardBatch[A]) -> int:
        """A row brings this many top-k indices to the first layer of a stage."""
        indexer = self._config.indexer
        if indexer is None or self._config.owns_indexer[layer] or rows.longest <= indexer.top_k:
            return 0
        return indexer.top_k
