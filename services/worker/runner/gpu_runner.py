"""A runner that keeps the GPU fed: a step's model is launched before the last step's tokens are back."""

from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fourstroke.v1.worker_pb2 import BatchResult
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.device.device import Fence
from fourstroke.worker.kernels.interface import Rows
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import PagedCache
from fourstroke.worker.runner.graph_runner import Feed, Tables
from fourstroke.worker.runner.input_batch import Slots
from fourstroke.worker.runner.logits_processors import LogitRules
from fourstroke.worker.runner.model_runner import Feeder, Outcome, Runner
from fourstroke.worker.runner.step import Step

POLL_SECONDS = 1e-4


class _Flight(NamedTuple):
    """A step whose work is all in the device's queue."""

    outcome: Outcome
    fence: Fence
    reply: Callable[[BatchResult], None]


class GpuRunner(Runner[Tensor]):
    kernels: TritonKernels

    def __init__(
        self,
        model: GlmModel[Tensor],
        cache: PagedCache[Tensor],
        slots: Slots,
        rules: LogitRules,
        text_tokens: int,
        limits: StepLimits,
    ) -> None:
        self.tables = Tables(cast(TritonKernels, model.kernels).gpu, *slots.block_tables.shape)
        self.feeds: list[Feed] = []
        self._most_rows = limits.rows
        super().__init__(model, cache, slots, rules, text_tokens, limits.decode_rows)

    @torch.inference_mode()
    def run(self, steps: SimpleQueue[Step | None]) -> None:
        # A step's rows depend on how many drafts the last one accepted, and an earlier stage may be
        # unable to send them until the last step has been answered.
        if self.speculate or self.model.peers.pipeline.size > 1:
            super().run(steps)
            return
        flight: _Flight | None = None
        while True:
            if flight and flight.fence.query():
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
            flight = _Flight(self.sample(step.batch, hidden), self.kernels.gpu.fence(), step.reply)
        if flight:
            self._land(flight)

    def collect(self, outcome: Outcome, result: BatchResult, fence: Fence | None = None) -> BatchResult:
        """Without a `fence`, waits for all that has been launched."""
        if outcome.tokens is not None or outcome.prompt_scores or fence:
            (fence or self.kernels.gpu.fence()).synchronize()
        return super().collect(outcome, result)

    def _feed(self, forward: Callable[[Rows[Tensor]], Tensor], most_rows: int) -> Feeder[Tensor]:
        self.feeds.append(Feed(self.tables, forward, self._most_rows, most_rows))
        return self.feeds[-1].run

    def fetch(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        downloads = [self.kernels.download(tensor) for tensor in tensors]
        self.kernels.gpu.fence().synchronize()
        return super().fetch(downloads)

    def _land(self, flight: _Flight) -> None:
        flight.reply(self.collect(flight.outcome, BatchResult(), flight.fence))

    def _update_tables(self, written: list[tuple[int, range]]) -> None:
        self.tables.update(self.slots.block_tables, written)

    def _pick_tokens(self, logits: Tensor, slots: list[int]) -> Tensor:
        tokens = super()._pick_tokens(logits, slots)
        self.tables.keep_tokens(slots, tokens)
        return tokens
