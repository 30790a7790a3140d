"""A runner that keeps the GPU fed: a step's model is launched before the last step's tokens are back."""

from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fourstroke.v1.worker_pb2 import BatchResult
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.device.device import Event
from fourstroke.worker.kernels.interface import ForwardBatch
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.runner.graph_runner import GraphRunner, Tables
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.model_runner import ForwardPass, ModelRunner, Outcome
from fourstroke.worker.runner.step import Step

POLL_SECONDS = 1e-4


class _Flight(NamedTuple):
    """A step whose work is all in the device's queue."""

    outcome: Outcome
    event: Event
    reply: Callable[[BatchResult], None]


class GpuRunner(ModelRunner[Tensor]):
    kernels: TritonKernels

    def __init__(
        self,
        model: GlmModel[Tensor],
        cache: KVCache[Tensor],
        input_batch: InputBatch,
        logits_processors: LogitsProcessors,
        text_tokens: int,
        limits: StepLimits,
    ) -> None:
        self.tables = Tables(cast(TritonKernels, model.kernels).gpu, *input_batch.block_tables.shape)
        self.graph_runners: list[GraphRunner] = []
        self._most_rows = limits.rows
        super().__init__(model, cache, input_batch, logits_processors, text_tokens, limits.decode_rows)

    @torch.inference_mode()
    def run(self, steps: SimpleQueue[Step | None]) -> None:
        # A step's rows depend on how many drafts the last one accepted, and an earlier stage may be
        # unable to send them until the last step has been answered.
        if self.speculate or self.model.groups.pp.world_size > 1:
            super().run(steps)
            return
        flight: _Flight | None = None
        while True:
            if flight and flight.event.query():
                self._land(flight)
                flight = None
            try:
                # Waiting for the device alone would leave it idle until the next step had been launched.
                step = steps.get(timeout=POLL_SECONDS if flight else None)
            except Empty:
                continue
            if step is None:
                break
            hidden = self.forward(step.batch)
            if flight:
                self._land(flight)
            flight = _Flight(self.sample(step.batch, hidden), self.kernels.gpu.record_event(), step.reply)
        if flight:
            self._land(flight)

    def collect(self, outcome: Outcome, result: BatchResult, event: Event | None = None) -> BatchResult:
        """Without a `event`, waits for all that has been launched."""
        if outcome.tokens is not None or outcome.prompt_scores or event:
            (event or self.kernels.gpu.record_event()).synchronize()
        return super().collect(outcome, result)

    def _wrap_forward(
        self, forward: Callable[[ForwardBatch[Tensor]], Tensor], most_rows: int
    ) -> ForwardPass[Tensor]:
        self.graph_runners.append(GraphRunner(self.tables, forward, self._most_rows, most_rows))
        return self.graph_runners[-1].run

    def fetch(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        downloads = [self.kernels.download(tensor) for tensor in tensors]
        self.kernels.gpu.record_event().synchronize()
        return super().fetch(downloads)

    def _land(self, flight: _Flight) -> None:
        flight.reply(self.collect(flight.outcome, BatchResult(), flight.event))

    def _update_tables(self, written: list[tuple[int, range]]) -> None:
        self.tables.update(self.input_batch.block_tables, written)

    def _pick_tokens(self, logits: Tensor, slots: list[int]) -> Tensor:
        tokens = super()._pick_tokens(logits, slots)
        self.tables.keep_tokens(slots, tokens)
        return tokens
