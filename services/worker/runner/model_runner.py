"""Runs a step in three stages: forward, sample, collect. Only the last waits for a GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.common.failures import LOGITS_NOT_FINITE
from fourstroke.common.tokens import unpack_ids
from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.kernels.interface import A, ForwardBatch, Span
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.runner.input_batch import PENDING, InputBatch, RequestState
from fourstroke.worker.runner.lockstep import Lockstep
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.scoring import ScoreTable, score
from fourstroke.worker.runner.step import Step

ForwardPass = Callable[[ForwardBatch[NDArray[np.int32]]], A]


class Hidden(NamedTuple, Generic[A]):
    """The final states of a step's rows."""

    states: A
    spans: Sequence[Span]


@dataclass
class Outcome:
    """What a step sampled and scored. Its tensors are downloads, which a GPU may still be filling."""

    requests: dict[int, RequestState] = field(default_factory=dict)  # that sampled, by slot
    tokens: Tensor | None = None  # one for each of them
    failures: dict[int, str] = field(default_factory=dict)
    prompt_scores: dict[int, list[ScoreTable]] = field(default_factory=dict)
    output_scores: list[tuple[list[int], ScoreTable]] = field(default_factory=list)  # a row for each slot
    # Each row's slot, and the sum of its logits, which is finite only if they all are.
    logit_sums: list[tuple[list[int], Tensor]] = field(default_factory=list)

    def corrupted_slots(self) -> set[int]:
        return {
            slot
            for slots, sums in self.logit_sums
            for slot, total in zip(slots, sums.tolist(), strict=True)
            if not math.isfinite(total)
        }


class ModelRunner(Generic[A]):
    def __init__(
        self,
        model: GlmModel[A],
        cache: KVCache[A],
        input_batch: InputBatch,
        logits_processors: LogitsProcessors,
        text_tokens: int,
        decode_rows: int = 0,
    ) -> None:
        self.model = model
        self.kernels = model.kernels
        self.cache = cache
        self.input_batch = input_batch
        self.logits_processors = logits_processors
        self.text_tokens = min(text_tokens, model.config.vocab_size)
        self.speculate: Callable[[Batch], BatchResult] | None = None  # runs steps instead, if set
        dp_group = (
            model.groups.dp_cpu if model.config.experts else GroupCoordinator()
        )  # they share nothing else
        self._lockstep: Lockstep[A] = Lockstep(dp_group, input_batch.block_tables)
        self._main_pass = self.make_pass(lambda rows: self.model.forward(rows, self.cache), decode_rows)

    def run(self, steps: SimpleQueue[Step | None]) -> None:
        """Answer each step, in order, until None arrives."""
        while step := steps.get():
            step.reply(self.execute(step.batch))
            self.kernels.give_way()

    @torch.inference_mode()
    def execute(self, batch: Batch) -> BatchResult:
        if self.speculate:
            result = self.speculate(batch)
            self._lockstep.finish()
            return result
        if not self.model.shard.is_last:
            return self.leave_sampling(self.forward(batch))
        return self.collect(self.sample(batch, self.forward(batch)), BatchResult())

    def forward(self, batch: Batch) -> Hidden[A] | None:
        """May run before the previous step is collected."""
        self.prepare(batch)
        hidden = self.compute(list(batch.slots), list(batch.counts), every_state=False)
        self._lockstep.finish()
        return hidden

    def leave_sampling(self, hidden: Hidden[A] | None) -> BatchResult:
        """On a pipeline stage before the last, which only notes whose tokens are being drawn."""
        for span in hidden.spans if hidden else ():
            if (request_state := self.input_batch.requests[span.slot]).samples:
                request_state.tokens.append(PENDING)
        return BatchResult()

    def sample(self, batch: Batch, hidden: Hidden[A] | None) -> Outcome:
        """Must follow the previous step's `collect`, because penalties and grammars need its tokens."""
        self.update_logits_processors(batch)
        if hidden is None:
            return Outcome()
        outcome = self.score_prompts(hidden)
        if spans := [span for span in hidden.spans if self.input_batch.requests[span.slot].samples]:
            logits = self.logits(hidden.states, [span.first_row + span.rows - 1 for span in spans])
            self.draw(logits, [span.slot for span in spans], outcome)
        return outcome

    def prepare(self, batch: Batch) -> None:
        self._update_tables(self.input_batch.update(batch))
        if batch.copy_sources:
            self.cache.copy(self.indices(batch.copy_sources), self.indices(batch.copy_targets))

    def compute(self, slots: list[int], counts: list[int], every_state: bool = True) -> Hidden[A] | None:
        """Without `every_state`, a row that neither samples nor is scored may have any final state."""
        if not slots:
            return None
        rows = self.input_batch.advance(slots, counts)
        if not every_state and len(rows.tokens) > len(slots):
            rows = replace(rows, wanted=[self._wanted_of(span) for span in rows.spans])
        return Hidden(self._main_pass(rows), rows.spans)

    def update_logits_processors(self, batch: Batch) -> None:
        for slot in batch.vacated_slots:
            self.logits_processors.remove(slot)
        for arrival in batch.arrivals:
            self.logits_processors.add(arrival.slot, arrival.request, unpack_ids(arrival.output))

    def score_prompts(self, hidden: Hidden[A]) -> Outcome:
        outcome = Outcome()
        for span in hidden.spans:
            self._score_prompt(hidden.states, span, outcome)
        return outcome

    def logits(self, states: A, rows: Sequence[int]) -> Tensor:
        return self.model.head.logits(states[self.indices(rows)])

    def draw(self, logits: Tensor, slots: list[int], outcome: Outcome) -> Outcome:
        """Sample each slot's next token from its row of `logits`, which this changes."""
        outcome.requests = {slot: self.input_batch.requests[slot] for slot in slots}
        scored: dict[int, list[int]] = {}  # rows, by the number of alternatives that they want
        for row, request_state in enumerate(outcome.requests.values()):
            request_state.tokens.append(PENDING)
            if request_state.request.HasField("logprobs"):
                scored.setdefault(request_state.request.logprobs, []).append(row)

        self._note_sums(logits, slots, outcome)
        indices = [self.tensor(rows) for rows in scored.values()]
        logprobs = [logits[index].log_softmax(dim=1) for index in indices]
        logits[:, self.text_tokens :].fill_(-torch.inf)
        outcome.failures = self.logits_processors.apply(logits, slots)
        tokens = self._pick_tokens(logits, slots)
        outcome.tokens = self.kernels.download(tokens)
        for (alternatives, rows), index, own in zip(scored.items(), indices, logprobs, strict=True):
            table = self._score(own, tokens[index], alternatives)
            outcome.output_scores.append(([slots[row] for row in rows], table))
        return outcome

    def collect(self, outcome: Outcome, result: BatchResult) -> BatchResult:
        """Add the outcome to `result`."""
        tokens: list[int] = [] if outcome.tokens is None else outcome.tokens.tolist()
        failures = self.logits_processors.advance(list(outcome.requests), tokens) | outcome.failures
        failures |= dict.fromkeys(outcome.corrupted_slots(), LOGITS_NOT_FINITE)
        for slot, error in failures.items():
            result.failures.add(slot=slot, error=error)
        for slot, tables in outcome.prompt_scores.items():
            if slot not in failures:
                scores = [each for table in tables for each in table.to_messages()]
                result.scores.add(slot=slot, prompt=scores)
        for (slot, request_state), token in zip(outcome.requests.items(), tokens, strict=True):
            request_state.tokens[-1] = token  # even after a failure: the next step is already planned
            if slot not in failures:
                result.slots.append(slot)
                result.tokens.append(token)
        for slots, table in outcome.output_scores:
            for slot, each in zip(slots, table.to_messages(), strict=True):
                if slot not in failures:
                    result.scores.add(slot=slot, output=[each])
        return result

    def make_pass(self, forward: Callable[[ForwardBatch[A]], A], most_rows: int) -> ForwardPass[A]:
        """Runs `forward` on rows from the host. A GPU replays it for up to `most_rows`, and may pad them."""
        return self._lockstep.enlist(self._wrap_forward(forward, most_rows))

    def fetch(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        return [tensor.tolist() for tensor in tensors]

    def indices(self, values: Sequence[int]) -> A:
        return self.kernels.array(np.array(values, np.int64))

    def tensor(self, values: Sequence[int]) -> Tensor:
        return torch.as_tensor(self.indices(values))

    def _update_tables(self, written: list[tuple[int, range]]) -> None:
        """On the host, kernels read the block tables where they lie."""

    def _wrap_forward(self, forward: Callable[[ForwardBatch[A]], A], most_rows: int) -> ForwardPass[A]:
        return lambda host: forward(self._upload(host))

    def _upload(self, host: ForwardBatch[NDArray[np.int32]]) -> ForwardBatch[A]:
        arrays = map(self.kernels.array, (host.tokens, host.positions, host.slots, host.block_tables))
        tokens, positions, slots, block_tables = arrays
        return ForwardBatch(
            tokens, positions, slots, block_tables, host.spans, host.longest, host.widest, host.wanted
        )

    def _wanted_of(self, span: Span) -> Span:
        scored = span.first_position in range(self.input_batch.requests[span.slot].unscored.stop)
        skipped = 0 if scored else span.rows - 1
        return Span(span.first_row + skipped, span.rows - skipped, span.first_position + skipped, span.slot)

    def _pick_tokens(self, logits: Tensor, slots: list[int]) -> Tensor:
        return self.kernels.sample(logits, self.input_batch.sampling_metadata(slots))

    def _score(self, logprobs: Tensor, tokens: Tensor, alternatives: int) -> ScoreTable:
        return ScoreTable(
            *map(self.kernels.download, score(logprobs, tokens, alternatives, self.text_tokens))
        )

    def _note_sums(self, logits: Tensor, slots: list[int], outcome: Outcome) -> None:
        outcome.logit_sums.append((slots, self.kernels.download(logits.sum(dim=1))))

    def _score_prompt(self, states: A, span: Span, outcome: Outcome) -> None:
        request_state = self.input_batch.requests[span.slot]
        first = max(span.first_position, request_state.unscored.start)
        end = min(span.first_position + span.rows, request_state.unscored.stop)
        rows_at_once = max(self.kernels.score_budget // (4 * self.model.config.vocab_size), 1)
        for position in range(first, end, rows_at_once):
            tokens = request_state.tokens[position + 1 : min(position + rows_at_once, end) + 1]
            row = span.first_row + position - span.first_position
            logits = self.model.head.logits(states[row : row + len(tokens)])
            self._note_sums(logits, [span.slot] * len(tokens), outcome)
            logprobs = logits.log_softmax(dim=1)
            del logits  # the budget holds one chunk's
            table = self._score(logprobs, self.tensor(tokens), request_state.request.prompt_logprobs)
            outcome.prompt_scores.setdefault(span.slot, []).append(table)
