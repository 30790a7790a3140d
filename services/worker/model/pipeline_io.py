"""What crosses a cut between two pipeline stages: the residual stream, and picks that are still in use."""

from typing import Generic

import numpy as np
import torch

from fourstroke.worker.config.shard_spec import Share
from fourstroke.worker.distributed.group_coordinator import Team, as_tensor, like
from fourstroke.worker.kernels.interface import A, Kernels, Rows


class Handover(Generic[A]):
    def __init__(self, share: Share, kernels: Kernels[A], stages: Team) -> None:
        self._config = share.config
        self._layers = share.main_layers
        self._stages = stages
        self._activation = kernels.array(np.zeros(1, np.float32))

    def receive(self, rows: Rows[A]) -> tuple[A, A | None]:
        count, new = len(rows.positions), as_tensor(self._activation).new_empty
        residual = like(self._activation, self._stages.receive(new(count, self._config.hidden_size)))
        if not (width := self._borrowed_picks(self._layers.start, rows)):
            return residual, None
        return residual, like(residual, self._stages.receive(new(count, width, dtype=torch.int32)))

    def send(self, x: A, residual: A, picks: A | None, rows: Rows[A]) -> A:
        self._stages.send_on(as_tensor(residual).add_(as_tensor(x)))
        if self._borrowed_picks(self._layers.stop, rows):
            assert picks is not None
            self._stages.send_on(as_tensor(picks))
        return residual

    def _borrowed_picks(self, layer: int, rows: Rows[A]) -> int:
        """How many a row brings to the layer after a cut."""
        indexer = self._config.indexer
        if indexer is None or self._config.owns_indexer[layer] or rows.longest <= indexer.top_k:
            return 0
        return indexer.top_k
