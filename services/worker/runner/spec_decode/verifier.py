"""Steps with drafts. A draft stands only if the model draws that very token, so the output never changes."""

from typing import Generic, Protocol

from torch import Tensor

from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.kernels.interface import A, Span
from fourstroke.worker.runner.input_batch import Resident
from fourstroke.worker.runner.model_runner import Hidden, Outcome, Runner


class Drafter(Protocol[A]):
    def propose(self, hidden: Hidden[A] | None, wanted: dict[int, int]) -> dict[int, list[int]]:
        """Up to `wanted` tokens for each slot, to follow its last. `hidden` spans the rows that stand."""


class Verifier(Generic[A]):
    def __init__(self, runner: Runner[A], drafter: Drafter[A], drafts: int, context: int) -> None:
        self._runner = runner
        self._residents = runner.slots.residents
        self._drafter = drafter
        self._most_drafts = drafts
        self._context = context

    def execute(self, batch: Batch) -> BatchResult:
        runner = self._runner
        runner.prepare(batch)
        counts, drafts = self._lay_out(batch)
        hidden = runner.compute(list(counts), list(counts.values()))
        for slot, guesses in drafts.items():  # their cache entries lie past `computed`, and get overwritten
            resident = self._residents[slot]
            del resident.tokens[-len(guesses) :]
            resident.computed -= len(guesses)
        if not runner.model.share.is_last:
            return runner.leave_sampling(hidden)

        runner.update_rules(batch)
        result = BatchResult()
        if hidden is not None:
            self._draw_in_rounds(hidden, drafts, result)
            hidden = Hidden(hidden.states, [self._standing(span) for span in hidden.spans])
        wanted = {
            slot: min(self._room(self._residents[slot]) - 1, self._most_drafts) for slot in result.slots
        }
        proposals = self._drafter.propose(
            hidden, {slot: count for slot, count in wanted.items() if count > 0}
        )
        for slot in counts:
            self._residents[slot].drafts = proposals.get(slot, [])
        return result

    def _room(self, resident: Resident) -> int:
        """Tokens that it may still generate."""
        return min(resident.prompt_length + resident.request.max_tokens, self._context) - len(resident.tokens)

    def _lay_out(self, batch: Batch) -> tuple[dict[int, int], dict[int, list[int]]]:
        """Rows by slot, and the drafts among them, which are appended to the slots' tokens."""
        counts, drafts = {}, {}
        for slot, count in zip(batch.slots, batch.counts, strict=True):
            resident = self._residents[slot]
            if len(resident.tokens) - resident.computed > 1 or not resident.request.max_tokens:
                counts[slot] = count
            elif self._room(resident) > 0:  # else drafts brought it to its end sooner than was planned for
                if guesses := resident.drafts[: count - 1]:
                    drafts[slot] = guesses
                    resident.tokens.extend(guesses)
                counts[slot] = 1 + len(guesses)
        return counts, drafts

    def _draw_in_rounds(self, hidden: Hidden[A], drafts: dict[int, list[int]], result: BatchResult) -> None:
        """One position at a time, so that penalties and grammars only ever see tokens that stand."""
        rows: list[int] = []
        next_row: dict[int, int] = {}  # of `logits`, for the slots that are still drawing
        for span in hidden.spans:
            if self._residents[span.slot].samples:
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
                self._residents[slot].computed += 1

    def _accepts(self, slot: int, guesses: list[int]) -> bool:
        resident = self._residents[slot]
        return guesses[:1] == [resident.tokens[-1]] and guesses[0] not in resident.request.end_tokens

    def _standing(self, span: Span) -> Span:
        return span._replace(rows=self._residents[span.slot].computed - span.first_position)
