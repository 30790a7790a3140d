"""Each token's chosen experts are kept on the host, paged like the cache, so that prefix hits have them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.request_state import RequestState
from fourstroke.worker.runner.step_plan import StepPlan


class RoutedExpertsCache:
    def __init__(self, config: ModelConfig, blocks: int, block_tokens: int) -> None:
        assert config.experts is not None
        dtype = np.dtype(f"<u{config.experts.id_bytes}")
        self.pages = np.zeros((blocks, block_tokens, config.main_layers, config.experts.chosen), dtype)
        self._expert_layers = np.flatnonzero(config.has_experts[: config.main_layers])  # the others stay 0

    def write(self, table: NDArray[np.int32], first_position: int, ids: NDArray[np.int32]) -> None:
        """`ids` is [positions, expert layers, chosen]."""
        blocks, places = self._locate(table, range(first_position, first_position + len(ids)))
        self.pages[blocks[:, None], places[:, None], self._expert_layers] = ids

    def read(self, table: NDArray[np.int32], positions: range) -> NDArray[np.generic]:
        return self.pages[self._locate(table, positions)]

    def _locate(
        self, table: NDArray[np.int32], positions: range
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        depths, places = np.divmod(np.arange(positions.start, positions.stop), self.pages.shape[1])
        return table[depths], places


class _KeptRows(NamedTuple):
    slot: int
    rows: slice
    first_position: int


class RoutedExpertsStep:
    """One step's choices come from the device. Steps land in order, so the pages follow the cache."""

    def __init__(
        self, cache: RoutedExpertsCache, batch: Batch, plan: StepPlan, inputs: InputBatch, ids: Tensor | None
    ) -> None:
        self._cache = cache
        self._batch = batch
        self._plan = plan
        self._ids = ids  # [rows, expert layers, chosen]; None if the step has no rows
        self._requests: Mapping[int, RequestState] = {slot: inputs.requests[slot] for slot in batch.slots}
        self._tables = inputs.block_tables  # a slot's entries stay until its steps have been answered

    def land(self, kept: Sequence[int], result: BatchResult) -> None:
        """Each draw's request has just been given `kept` tokens."""
        cache, batch = self._cache, self._batch
        if batch.copy_sources:
            cache.pages[list(batch.copy_targets)] = cache.pages[list(batch.copy_sources)]
        if self._ids is None:
            return
        ids, stretches = self._ids.numpy(), list(self._kept_rows(kept))
        for slot, rows, first_position in stretches:
            cache.write(self._tables[slot], first_position, ids[rows])
        drawing = {draw.slot for draw in self._plan.draws}
        for slot, rows, first_position in stretches:  # only now, since requests of one step may share blocks
            request = self._requests[slot]
            last = len(request.tokens) - 1
            only_read = first_position + rows.stop - rows.start > last  # its prompt is all that it wants
            if request.routed is not None and (slot in drawing or only_read):
                self._answer(result, slot, range(request.routed, last))
                request.routed = max(request.routed, last)

    def _kept_rows(self, kept: Sequence[int]) -> Iterator[_KeptRows]:
        """Rejected drafts are left out. The log tells where a draw stood; its spans may overstate that."""
        plan = self._plan
        first_spans = {span.slot: span for span in reversed(plan.spans)}
        for draw, tokens in zip(plan.draws, kept, strict=True):
            start, stop = first_spans.pop(draw.slot).first_row, plan.sample_rows[draw.first] + tokens
            if tokens:
                yield _KeptRows(draw.slot, slice(start, stop), len(draw.request.tokens) - 1 - (stop - start))
        for span in first_spans.values():
            yield _KeptRows(span.slot, slice(span.first_row, span.first_row + span.rows), span.first_position)

    def _answer(self, result: BatchResult, slot: int, positions: range) -> None:
        ids, stretch = self._cache.read(self._tables[slot], positions), result.routed_experts[slot]
        stretch.first_position, stretch.id_bytes, stretch.ids = positions.start, ids.itemsize, ids.tobytes()
        stretch.positions, stretch.layers, stretch.chosen = ids.shape
