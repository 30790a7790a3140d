"""Log-probabilities, of the model's own distribution: before temperature, penalties and masks."""

from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from fourstroke.v1.request_pb2 import Score
from fourstroke.worker.kernels.interface import A, Span
from fourstroke.worker.runner.device_step import DeviceStep
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.step_plan import StepPlan

LOWEST = -9999.0  # JSON has no infinity


class ScoreTable(NamedTuple):
    """One row for each token. Making it waits for no device; `to_messages` does."""

    logprobs: Tensor
    ranks: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor
    sums: Tensor  # of each row, finite only if all its logits were

    def to_messages(self) -> list[Score]:
        return [
            Score(logprob=logprob, rank=rank, top_tokens=top_tokens, top_logprobs=top_logprobs)
            for logprob, rank, top_tokens, top_logprobs in zip(*map(Tensor.tolist, self[:4]), strict=True)
        ]


class OutputLogprobs(NamedTuple):
    """For the samples that want one number of alternatives."""

    samples: list[int]
    on_device: Tensor  # the same
    logprobs: Tensor
    alternatives: int


class Scorer(Generic[A]):
    def __init__(self, step: DeviceStep[A], batch: InputBatch) -> None:
        self._step = step
        self._stream = step.stream
        self._requests = batch.requests

    def output_logprobs(self, plan: StepPlan, logits: Tensor) -> list[OutputLogprobs]:
        """To be taken before anything changes the logits."""
        groups: dict[int, list[int]] = {}
        for request, _, first, count in plan.draws:
            if request.request.HasField("logprobs"):
                groups.setdefault(request.request.logprobs, []).extend(range(first, first + count))
        indices = [self._stream.upload(np.array(samples, np.int64)) for samples in groups.values()]
        return [
            OutputLogprobs(samples, index, logits[index].log_softmax(dim=1), alternatives)
            for (alternatives, samples), index in zip(groups.items(), indices, strict=True)
        ]

    def score_outputs(self, groups: list[OutputLogprobs]) -> list[tuple[list[int], ScoreTable]]:
        sampled = self._step.sampled.value
        return [
            (samples, self._score(logprobs, sampled[index], alternatives))
            for samples, index, logprobs, alternatives in groups
        ]

    def score_prompts(self, plan: StepPlan) -> dict[int, list[ScoreTable]]:
        step = self._step
        tables: dict[int, list[ScoreTable]] = {}
        at_once = max(step.kernels.score_budget // (4 * step.model.config.vocab_size), 1)
        for span in plan.spans:
            request = self._requests[span.slot]
            first = max(span.first_position, request.unscored.start)
            end = min(span.first_position + span.rows, request.unscored.stop)
            for position in range(first, end, at_once):
                tokens = np.array(request.tokens[position + 1 : min(position + at_once, end) + 1], np.int64)
                row = span.first_row + position - span.first_position
                hidden = step.kernels.wrap(step.hidden.value[row : row + len(tokens)])
                logprobs = step.model.head.logits(hidden).log_softmax(dim=1)
                table = self._score(logprobs, self._stream.upload(tokens), request.request.prompt_logprobs)
                tables.setdefault(span.slot, []).append(table)
        return tables

    def wanted_rows(self, plan: StepPlan) -> list[Span]:
        """The rows whose final states are sampled from or scored, and at least one of each span."""
        sampled, wanted = {draw.slot: draw.rows for draw in plan.draws}, []
        for span in plan.spans:
            scored = span.first_position < self._requests[span.slot].unscored.stop
            skipped = 0 if scored else span.rows - sampled.get(span.slot, 1)
            wanted.append(
                Span(span.first_row + skipped, span.rows - skipped, span.first_position + skipped, span.slot)
            )
        return wanted

    def _score(self, logprobs: Tensor, tokens: Tensor, alternatives: int) -> ScoreTable:
        """One token for each row of `logprobs`. Alternatives come from the ids that have text."""
        text_tokens = self._step.text_tokens
        own = logprobs.gather(1, tokens.long()[:, None])
        ranks = (logprobs > own).sum(dim=1) + 1
        top = logprobs[:, :text_tokens].topk(min(alternatives, text_tokens), dim=1)
        columns = (
            own[:, 0].clamp(min=LOWEST),
            ranks,
            top.indices,
            top.values.clamp(min=LOWEST),
            logprobs.sum(dim=1),
        )
        return ScoreTable(*map(self._stream.download, columns))
