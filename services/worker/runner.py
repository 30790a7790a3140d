"""Runs steps: update the batch, copy blocks, run the model, score prompts, sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic

import numpy as np
import torch

from fourstroke.common.tokens import unpack_ids
from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.cache import PagedCache
from fourstroke.worker.kernels.interface import A, Rows, Span
from fourstroke.worker.models.glm import GlmModel
from fourstroke.worker.rules import LogitRules
from fourstroke.worker.scoring import score
from fourstroke.worker.slots import Slots


@dataclass(frozen=True)
class Step:
    batch: Batch
    reply: Callable[[BatchResult], None]


class Runner(Generic[A]):
    def __init__(
        self, model: GlmModel[A], cache: PagedCache[A], slots: Slots, rules: LogitRules, text_tokens: int
    ) -> None:
        self.model = model
        self.kernels = model.kernels
        self.cache = cache
        self.slots = slots
        self.rules = rules
        self.text_tokens = min(text_tokens, model.config.vocab_size)

    def run(self, steps: SimpleQueue[Step | None]) -> None:
        """Answer each step, in order, until None arrives."""
        while step := steps.get():
            step.reply(self.execute(step.batch))

    @torch.inference_mode()
    def execute(self, batch: Batch) -> BatchResult:
        result = BatchResult()
        self._update(batch)
        if batch.slots:
            host = self.slots.advance(list(batch.slots), list(batch.counts))
            arrays = map(self.kernels.array, (host.tokens, host.positions, host.slots, host.block_tables))
            tokens, positions, slots, block_tables = arrays
            rows = Rows(tokens, positions, slots, block_tables, host.spans, host.longest)
            hidden = self.model.forward(rows, self.cache)
            for span in rows.spans:
                self._score_prompt(hidden, span, result)
            self._sample(
                hidden, [span for span in rows.spans if self.slots.residents[span.slot].samples], result
            )
        return result

    def _update(self, batch: Batch) -> None:
        self.slots.update(batch)
        for slot in batch.vacated_slots:
            self.rules.remove(slot)
        for arrival in batch.arrivals:
            self.rules.add(arrival.slot, arrival.request, unpack_ids(arrival.output))
        if batch.copy_sources:
            self.cache.copy(self._indices(batch.copy_sources), self._indices(batch.copy_targets))

    def _indices(self, values: Sequence[int]) -> A:
        return self.kernels.array(np.array(values, np.int64))

    def _score_prompt(self, hidden: A, span: Span, result: BatchResult) -> None:
        resident = self.slots.residents[span.slot]
        first = max(span.first_position, resident.unscored.start)
        end = min(span.first_position + span.rows, resident.unscored.stop)
        if first >= end:
            return
        scores = result.scores.add(slot=span.slot).prompt
        rows_at_once = max(self.kernels.score_budget // (4 * self.model.config.vocab_size), 1)
        for position in range(first, end, rows_at_once):
            tokens = resident.tokens[position + 1 : min(position + rows_at_once, end) + 1]
            row = span.first_row + position - span.first_position
            logprobs = self.model.head.logits(hidden[row : row + len(tokens)]).log_softmax(dim=1)
            scores.extend(score(logprobs, tokens, resident.request.prompt_logprobs, self.text_tokens))

    def _sample(self, hidden: A, spans: list[Span], result: BatchResult) -> None:
        if not spans:
            return
        slots = [span.slot for span in spans]
        residents = [self.slots.residents[slot] for slot in slots]
        logits = self.model.head.logits(
            hidden[self._indices([span.first_row + span.rows - 1 for span in spans])]
        )
        logprobs = {
            row: logits[row : row + 1].log_softmax(dim=1)
            for row, resident in enumerate(residents)
            if resident.request.HasField("logprobs")
        }
        logits[:, self.text_tokens :] = -torch.inf
        failures = self.rules.apply(logits, slots)
        tokens: list[int] = self.kernels.sample(logits, self.slots.draws(slots)).tolist()
        failures = self.rules.advance(slots, tokens) | failures

        for row, (slot, resident, token) in enumerate(zip(slots, residents, tokens, strict=True)):
            resident.tokens.append(token)  # even after a failure: the next step is already planned
            if slot in failures:
                result.failures.add(slot=slot, error=failures[slot])
                continue
            result.slots.append(slot)
            result.tokens.append(token)
            if row in logprobs:
                output = score(logprobs[row], [token], resident.request.logprobs, self.text_tokens)
                result.scores.add(slot=slot, output=output)
