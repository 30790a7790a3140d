"""Brings a step's rows to the device, in buffers that never move, and runs a model on them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.worker.config.formats import round_up
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.device.device import Device, Work
from fourstroke.worker.kernels.interface import ForwardBatch, Span
from fourstroke.worker.runner.input_batch import PENDING

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Times top_k. The first needs no indexer, and a shorter bound means fewer rounds of scoring and selecting.
GRAPH_LENGTHS = (1, 16, 128)
PADDING_ROW = np.array([[0], [-1], [0]], np.int32)  # token, position, slot


class Tables:
    """What the device keeps of the slots."""

    def __init__(self, device: Device, slots: int, blocks: int) -> None:
        self.device = device
        self.blocks = device.empty(slots, blocks, dtype=torch.int32).zero_()
        self.last_tokens = device.empty(slots, dtype=torch.int32).zero_()  # that each slot sampled

    def update(self, host: NDArray[np.int32], written: list[tuple[int, range]]) -> None:
        if written:
            width = host.shape[1]
            places = np.concatenate([np.arange(run.start, run.stop) + slot * width for slot, run in written])
            self.blocks.view(-1)[self.device.upload(places)] = self.device.upload(host.take(places))

    def keep_tokens(self, slots: Sequence[int], tokens: Tensor) -> None:
        self.last_tokens[self.device.upload(np.array(slots, np.int64))] = tokens


class GraphRunner:
    def __init__(
        self, tables: Tables, model: Callable[[ForwardBatch[Tensor]], Tensor], rows: int, replayed_rows: int
    ) -> None:
        """`rows` is the most in a step. With graphs, up to `replayed_rows` are padded and replayed."""
        self.device = tables.device
        self._tables = tables
        self._model = model
        self._replayed_rows = replayed_rows
        # Triton compiles anew for a pointer that is not 16-byte aligned.
        self._inputs = self.device.empty(len(PADDING_ROW), round_up(rows, 4), dtype=torch.int32)
        self._sizes: list[int] = []
        self._lengths: list[int] = []
        self._graphs: dict[tuple[int, int], Work] = {}

    def capture_graphs(self, indexer: IndexerConfig | None, longest: int) -> int:
        """Returns their number."""
        self._sizes = _steps_up_to(GRAPH_ROWS, min(self._replayed_rows, GRAPH_ROWS[-1]))
        self._lengths = _graph_lengths(indexer, longest)
        self._stage(np.repeat(PADDING_ROW, self._sizes[-1], axis=1))  # so capturing writes to no cache
        # The largest goes first, and the others fit into the memory that it frees.
        shapes = [(size, length) for size in reversed(self._sizes) for length in reversed(self._lengths)]
        graphs = self.device.capture([partial(self._forward, size, (), length) for size, length in shapes])
        self._graphs = dict(zip(shapes, graphs, strict=True))
        return len(graphs)

    def run(self, host: ForwardBatch[NDArray[np.int32]]) -> Tensor:
        """Final hidden states, perhaps with padding rows at the end. They last until the next call."""
        inputs, count = np.stack([host.tokens, host.positions, host.slots]), len(host.tokens)
        widest = max(count, host.widest)  # DP ranks replay graphs of one size, or none of them does
        if not self._sizes or widest > self._sizes[-1]:
            self._stage(inputs)
            return self._forward(count, host.spans, host.longest, widest)
        size = self._sizes[bisect_left(self._sizes, widest)]
        self._stage(np.hstack([inputs, np.repeat(PADDING_ROW, size - count, axis=1)]))
        return self._graphs[size, self._lengths[bisect_left(self._lengths, host.longest)]]()

    def _stage(self, inputs: NDArray[np.int32]) -> None:
        self._inputs[:, : inputs.shape[1]] = self.device.upload(inputs)

    def _forward(self, count: int, spans: Sequence[Span], longest: int, widest: int = 0) -> Tensor:
        tokens, positions, slots = self._inputs[:, :count].unbind()
        tokens = torch.where(tokens == PENDING, self._tables.last_tokens.index_select(0, slots), tokens)
        return self._model(
            ForwardBatch(tokens, positions, slots, self._tables.blocks, spans, longest, widest)
        )


def _graph_lengths(indexer: IndexerConfig | None, longest: int) -> list[int]:
    return _steps_up_to([indexer.top_k * times for times in GRAPH_LENGTHS] if indexer else [], longest)


def _steps_up_to(steps: Sequence[int], last: int) -> list[int]:
    return [*(step for step in steps if step < last), last]
