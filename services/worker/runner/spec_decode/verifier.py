"""Steps with drafts. A draft stands only if the model draws that very token, so the output never changes."""

from typing import Generic, Protocol

from torch import Tensor

from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.kernels.interface import A, Span
from fourstroke.worker.runner.input_batch import RequestState
from fourstroke.worker.runner.model_runner import Hidden, ModelRunner, Outcome


class Drafter(Protocol[A]):
    def propose(self, hidden: Hidden[A] | None, wanted: dict[int, int]) -> dict[int, list[int]]:
        """Up to `wanted` tokens for each slot, to follow its last. `hidden` spans the rows that stand."""


class Verifier(Generic[A]):
    def __init__(self, runner: ModelRunner[A], drafter: Drafter[A], drafts: int, context: int) -> None:
        self._runner = runner
        self._requests = runner.input_batch.requests
        self._drafter = drafter
        self._most_drafts = drafts
        self._context = context

    def execute(self, batch: Batch) -> BatchResult:
        runner = self._runner
        runner.prepare(batch)
        counts, drafts = self._lay_out(batch)
        hidden = runner.compute(list(counts), list(counts.values()))
        for slot, guesses in drafts.items():  # their cache entries lie past `computed`, and get overwritten
            request_state = self._requests[slot]
            del request_state.tokens[-len(guesses) :]
            request_state.computed -= len(guesses)
        if not runner.model.shard.is_last:
            return runner.leave_sampling(hidden)

        runner.update_logits_processors(batch)
        result = BatchResult()
        if hidden is not None:
            self._draw_in_rounds(hidden, drafts, result)
            hidden = Hidden(hidden.states, [self._standing(span) for span in hidden.spans])
        wanted = {slot: min(self._room(self._requests[slot]) - 1, self._most_drafts) for slot in result.slots}
        proposals = self._drafter.propose(
            hidden, {slot: count for slot, count in wanted.items() if count > 0}
        )
        for slot in counts:
            self._requests[slot].drafts = proposals.get(slot, [])
        return result

    def _room(self, request_state: RequestState) -> int:
        """Tokens that it may still generate."""
        return min(request_state.prompt_length + request_state.request.max_tokens, self._context) - len(
            request_state.tokens
        )

    def _lay_out(self, batch: Batch) -> tuple[dict[int, int], dict[int, list[int]]]:
        """Rows by slot, and the drafts among them, which are appended to the slots' tokens."""
        counts, drafts = {}, {}
        for slot, count in zip(batch.slots, batch.counts, strict=True):
            request_state = self._requests[slot]
            if len(request_state.tokens) - request_state.computed > 1 or not request_state.request.max_tokens:
                counts[slot] = count
            elif (
                self._room(request_state) > 0
            ):  # else drafts brought it to its end sooner than was planned for
                if guesses := request_state.drafts[: count - 1]:
                    drafts[slot] = guesses
                    request_state.tokens.extend(guesses)
                counts[slot] = 1 + len(guesses)
        return counts, drafts

    def _draw_in_rounds(self, hidden: Hidden[A], drafts: dict[int, list[int]], result: BatchResult) -> None:
        """One position at a time, so that penalties and grammars only ever see tokens that stand."""
        rows: list[int] = []
        next_row: dict[int, int] = {}  # of `logits`, for the slots that are still drawing
        for span in hidden.spans:
            if self._requests[span.slot].samples:
                next_row[span.slot], end = len(rows), span.first_row + span.rows
                rows += range(end - 1 - len(drafts.get(span.slot, ())), end)
        outcome = self._runner.score_prompts(hidden)  # the first round collects it
        if not rows:
            self._runner.collect(outcome, result)
            return
        logits: Tensor = self._runner.logits(hidden.states, rows)
        counts = result.speculation
        counts.drafts, counts.draft_tokens = len(drafts), sum(map(len, drafts.values()))
        for place in range(self._most_drafts + 1):
            own = logits[self._runner.tensor(list(next_row.values()))] if drafts else logits
            failed = len(result.failures)
            self._runner.collect(self._runner.draw(own, list(next_row), outcome), result)
            outcome = Outcome()
            for failure in result.failures[failed:]:
                next_row.pop(failure.slot, None)
            next_row = {
                slot: row + 1
                for slot, row in next_row.items()
                if self._accepts(slot, drafts.get(slot, [])[place:])
            }
            if not next_row:
                return
            counts.accepted_tokens += len(next_row)
            for slot in next_row:
                self._requests[slot].computed += 1

    def _accepts(self, slot: int, guesses: list[int]) -> bool:
        request_state = self._requests[slot]
        return (
            guesses[:1] == [request_state.tokens[-1]] and guesses[0] not in request_state.request.end_tokens
        )

    def _standing(self, span: Span) -> Span:
        return span._replace(rows=self._requests[span.slot].computed - span.first_position)
