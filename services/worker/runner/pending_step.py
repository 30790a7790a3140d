"""A step whose work is all in the device's queue, and what becomes of its results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from torch import Tensor

from fourstroke.common.failures import LOGITS_NOT_FINITE
from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.request_pb2 import Score, Speculation
from fourstroke.v1.worker_pb2 import BatchResult
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.device.stream import Event
from fourstroke.worker.runner.logits_processors.batch import LogitsProcessors
from fourstroke.worker.runner.request_state import RequestState
from fourstroke.worker.runner.routed_experts import RoutedExpertsStep
from fourstroke.worker.runner.scoring import ScoreTable
from fourstroke.worker.runner.spec_decode.ngram import look_up
from fourstroke.worker.runner.step_plan import Draw, StepPlan


@dataclass
class Downloads:
    """What a step sends back. A GPU fills these tensors by the time that the step's event has passed."""

    sampled: Tensor | None = None
    logit_sums: Tensor | None = None
    accepted: Tensor | None = None
    slot_tokens: Tensor | None = None
    failures: dict[int, str] = field(default_factory=dict)
    output_scores: list[tuple[list[int], ScoreTable]] = field(
        default_factory=list
    )  # samples, and a row for each
    prompt_scores: dict[int, list[ScoreTable]] = field(default_factory=dict)  # by slot
    routed_experts: RoutedExpertsStep | None = None


class PendingStep(ABC):
    def __init__(self, draws: list[Draw]) -> None:
        self.draws = draws
        self._kept: list[int] | None = None  # tokens, of each draw

    def retire(self) -> None:
        """Wait for the tokens, and take back the rows of rejected drafts.

        Plans depend on this, so all ranks do it at the same point, however early they landed the step.
        """
        for draw, kept in zip(self.draws, self.land(), strict=True):
            draw.request.computed -= draw.rows - kept

    def land(self) -> list[int]:
        if self._kept is None:
            self._kept = self._take_tokens()
        return self._kept

    @abstractmethod
    def _take_tokens(self) -> list[int]:
        """Add each draw's tokens and drafts to its request. Returns how many tokens each got."""


class AwaitedStep(PendingStep):
    """A pipeline stage before the last learns its requests' tokens from that stage's reports."""

    def __init__(self, draws: list[Draw], reports: SimpleQueue[Report]) -> None:
        super().__init__(draws)
        self._reports = reports

    def _take_tokens(self) -> list[int]:
        drawn = self._reports.get().drawn
        for draw, own in zip(self.draws, drawn, strict=True):
            draw.request.tokens.extend(own.tokens)
            draw.request.drafts = list(own.drafts)
        return [len(own.tokens) for own in drawn]


class SampledStep(PendingStep):
    def __init__(
        self,
        plan: StepPlan,
        downloads: Downloads,
        event: Event,
        reply: Callable[[Report], None],
        processors: LogitsProcessors,
        speculation: SpeculativeConfig | None,
        tells_stages: bool,
    ) -> None:
        super().__init__(plan.draws)
        self.event = event
        self._drafts = plan.drafts
        self._downloads = downloads
        self._reply = reply
        self._processors = processors
        self._speculation = speculation
        self._tells_stages = tells_stages

    @property
    def landed(self) -> bool:
        return self._kept is not None

    def _take_tokens(self) -> list[int]:
        self.event.synchronize()
        downloads, report = self._downloads, Report()
        sampled, sums, accepted, slot_tokens = (
            [] if tensor is None else tensor.tolist()
            for tensor in (downloads.sampled, downloads.logit_sums, downloads.accepted, downloads.slot_tokens)
        )
        scores = {
            sample: score
            for samples, table in downloads.output_scores
            for sample, score in zip(samples, table.to_messages(), strict=True)
        }
        failures, kept = downloads.failures, []
        for slot, tables in downloads.prompt_scores.items():
            if all(table.sums.isfinite().all() for table in tables):
                report.result.scores.add(
                    slot=slot, prompt=[each for table in tables for each in table.to_messages()]
                )
            else:
                failures[slot] = LOGITS_NOT_FINITE
        for number, (request, slot, first, count) in enumerate(self.draws):
            rows = min(count, request.limit + 2 - len(request.tokens))  # the device ran none past the limit
            end = first + min(1 + (accepted[number] if accepted else 0), max(rows, 0))
            tokens = sampled[first:end]
            if rows > 1:
                _count(report.result.speculation, rows - 1, len(tokens) - 1)
            request.tokens.extend(tokens)  # even after a failure or an end token: the next step is planned
            request.drafts = self._propose(request, slot_tokens[slot] if slot_tokens else None)
            kept.append(len(tokens))
            if self._tells_stages:
                report.drawn.add(tokens=tokens, drafts=request.drafts)
            if not all(map(math.isfinite, sums[first:end])):
                failures[slot] = LOGITS_NOT_FINITE
            self._answer(report.result, slot, _up_to_the_end(tokens, request), first, scores)
        for slot, error in failures.items():
            report.result.failures.add(slot=slot, error=error)
        if downloads.routed_experts:
            downloads.routed_experts.land(kept, report.result)
        self._reply(report)
        return kept

    def _propose(self, request: RequestState, on_device: list[int] | None) -> list[int]:
        if on_device:
            return on_device[1 : 1 + self._drafts]
        return (
            look_up(request.tokens, self._drafts, self._speculation)
            if self._speculation and self._drafts
            else []
        )

    def _answer(
        self, result: BatchResult, slot: int, tokens: list[int], first: int, scores: dict[int, Score]
    ) -> None:
        failures = self._downloads.failures
        if slot not in failures and (error := self._processors.advance(slot, tokens)):
            failures[slot] = error
        if slot not in failures and tokens:
            result.slots.extend([slot] * len(tokens))
            result.tokens.extend(tokens)
            if first in scores:
                result.scores.add(slot=slot, output=[scores[first + place] for place in range(len(tokens))])


def _up_to_the_end(tokens: list[int], request: RequestState) -> list[int]:
    ends = request.request.end_tokens
    return next((tokens[: place + 1] for place, token in enumerate(tokens[:-1]) if token in ends), tokens)


def _count(counts: Speculation, drafts: int, accepted: int) -> None:
    counts.drafts += 1
    counts.draft_tokens += drafts
    counts.accepted_tokens += accepted
    for per_pos, reached in (
        (counts.draft_tokens_per_pos, drafts),
        (counts.accepted_tokens_per_pos, accepted),
    ):
        per_pos.extend([0] * (reached - len(per_pos)))
        for position in range(reached):
            per_pos[position] += 1
