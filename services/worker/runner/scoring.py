"""Log-probabilities or logits, as --logprobs-mode says: the model's own, or those that were sampled from."""

from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fourstroke.v1.request_pb2 import Request, Score
from fourstroke.worker.kernels.interface import A, Span
from fourstroke.worker.runner.device_step import DeviceStep
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.sampling_limits import apply_sampling_limits
from fourstroke.worker.runner.step_plan import StepPlan

LOWEST = -9999.0  # JSON has no infinity


class ScoreTable(NamedTuple):
    """One row for each token. Making it waits for no device; `to_messages` does."""

    named: bool  # if so, a row's alternatives begin with its own token, and may have it again
    logprobs: Tensor
    ranks: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor
    sums: Tensor  # of each row, finite only if all its logits were

    def to_messages(self) -> list[Score]:
        scores = []
        for logprob, rank, tokens, values in zip(*map(Tensor.tolist, self[1:5]), strict=True):
            if self.named:
                tokens, values = zip(*dict(zip(tokens, values, strict=True)).items(), strict=True)
            scores.append(Score(logprob=logprob, rank=rank, top_tokens=tokens, top_logprobs=values))
        return scores


class OutputLogprobs(NamedTuple):
    """For the samples that want the same number and kind of alternatives."""

    samples: list[int]
    requests: list[Request]  # one for each sample
    on_device: Tensor  # the samples
    raw: Tensor | None


class Scorer(Generic[A]):
    def __init__(self, step: DeviceStep[A], batch: InputBatch, mode: str) -> None:
        self._step = step
        self._stream = step.stream
        self._requests = batch.requests
        self._processed = mode.startswith("processed")
        self._normalises = mode.endswith("logprobs")

    def output_logprobs(self, plan: StepPlan, logits: Tensor) -> list[OutputLogprobs]:
        """To be taken before anything changes the logits."""
        groups: dict[tuple[int, int], dict[int, Request]] = {}
        for state, _, first, count in plan.draws:
            if (request := state.request).HasField("logprobs"):
                group = groups.setdefault((request.logprobs, len(request.logprob_token_ids)), {})
                group.update(dict.fromkeys(range(first, first + count), request))
        taken = []
        for group in groups.values():
            index = self._stream.upload(np.array(list(group), np.int64))
            raw = None if self._processed else self._normalise(logits[index])
            taken.append(OutputLogprobs(list(group), list(group.values()), index, raw))
        return taken

    def score_outputs(self, groups: list[OutputLogprobs]) -> list[tuple[list[int], ScoreTable]]:
        """To be called once the tokens are drawn."""
        return [(group.samples, self._score_group(group)) for group in groups]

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
                logprobs = self._normalise(step.model.head.logits(hidden))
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

    def _score_group(self, group: OutputLogprobs) -> ScoreTable:
        step, (_, requests, index, logprobs) = self._step, group
        tokens = step.sampled.value[index]
        if logprobs is None:
            logits, rules = step.logits.value[index], [request.sampling for request in requests]
            apply_sampling_limits(logits, rules, tokens, self._stream, step.kernels.score_budget)
            logprobs = self._normalise(logits)
        if not requests[0].logprob_token_ids:
            return self._score(logprobs, tokens, requests[0].logprobs)
        named = np.array([request.logprob_token_ids for request in requests], np.int64)
        return self._score(logprobs, tokens, self._stream.upload(named))

    def _normalise(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=1) if self._normalises else logits

    def _score(self, logprobs: Tensor, tokens: Tensor, alternatives: int | Tensor) -> ScoreTable:
        """One token for each row of `logprobs`. Alternatives are named, or the likeliest that have text."""
        text_tokens, tokens = self._step.text_tokens, tokens.long()[:, None]
        own = logprobs.gather(1, tokens)
        ranks = (logprobs > own).sum(dim=1) + 1
        if isinstance(alternatives, int):
            values, others = logprobs[:, :text_tokens].topk(min(alternatives, text_tokens), dim=1)
        else:
            others = torch.cat([tokens, alternatives], dim=1)
            values = logprobs.gather(1, others)
        columns = (own[:, 0].clamp(min=LOWEST), ranks, others, values.clamp(min=LOWEST), logprobs.sum(dim=1))
        return ScoreTable(not isinstance(alternatives, int), *map(self._stream.download, columns))
