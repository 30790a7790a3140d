"""Drafts with the checkpoint's draft layer, drawing with the noise that the model will use."""

from dataclasses import replace
from typing import Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.worker.kernels.interface import A, ForwardBatch, Span
from fourstroke.worker.model.draft import Reuse
from fourstroke.worker.runner.model_runner import Hidden, ModelRunner


class MtpDrafter(Generic[A]):
    """Inputs beyond the rows' positions stand in fixed buffers, so that a GPU can replay each pass."""

    def __init__(self, runner: ModelRunner[A], most_rows: int, decode_rows: int) -> None:
        config, array = runner.model.config, runner.kernels.array
        requests = min(len(runner.input_batch.block_tables), most_rows)
        self._runner = runner
        self._top_k = config.indexer.top_k if config.indexer and config.drafts_share_topk else 0
        self._tokens = array(np.zeros(most_rows, np.int32))
        self._states = array(np.zeros((most_rows, config.hidden_size), np.float32))
        self._writing_pass = runner.make_pass(self._write, decode_rows)
        if self._top_k:
            self._all_topk_indices = array(np.zeros((most_rows, self._top_k), np.int32))
            self._topk_indices = array(np.zeros((requests, self._top_k), np.int32))
            self._positions = array(np.zeros(requests, np.int32))
            self._reusing_pass = runner.make_pass(self._reuse, requests)

    def propose(self, hidden: Hidden[A] | None, wanted: dict[int, int]) -> dict[int, list[int]]:
        if hidden is None or (first := self._first_pass(hidden)) is None or not wanted:
            return {}
        (states, rows), indices = first, self._runner.indices
        slots = sorted(wanted, key=wanted.__getitem__, reverse=True)  # so that each pass takes a prefix
        spans = {span.slot: span for span in rows.spans}
        last_rows = indices([spans[slot].first_row + spans[slot].rows - 1 for slot in slots])
        states = states[last_rows]
        if self._top_k:
            self._topk_indices[: len(slots)] = self._all_topk_indices[last_rows]

        drawn = [self._draw(states[: len(slots)], slots, ahead=1)]
        for ahead in range(1, wanted[slots[0]]):
            going_on = [slot for slot in slots if wanted[slot] > ahead]
            count = len(going_on)
            self._tokens[:count], self._states[:count] = drawn[-1][:count], states[:count]
            states = self._later_pass(going_on, ahead, rows.longest)
            drawn.append(self._draw(states[:count], going_on, ahead + 1))
        columns = self._runner.fetch(drawn)
        return {slot: [column[row] for column in columns[: wanted[slot]]] for row, slot in enumerate(slots)}

    def _first_pass(self, hidden: Hidden[A]) -> tuple[A, ForwardBatch[NDArray[np.int32]]] | None:
        """Fills the draft layer's cache for every row whose next token is known."""
        spans: list[Span] = []
        sources: list[int] = []
        tokens: list[int] = []
        for span in hidden.spans:
            following = self._runner.input_batch.requests[span.slot].tokens[
                span.first_position + 1 : span.first_position + span.rows + 1
            ]
            if following:
                spans.append(span._replace(first_row=len(tokens), rows=len(following)))
                sources += range(span.first_row, span.first_row + len(following))
                tokens += following
        if not spans:
            return None
        rows = self._runner.input_batch.rows(spans, tokens)
        self._tokens[: len(tokens)] = self._runner.kernels.array(rows.tokens)
        self._states[: len(tokens)] = hidden.states[self._runner.indices(sources)]
        return self._writing_pass(rows), rows

    def _later_pass(self, slots: list[int], ahead: int, first_longest: int) -> A:
        last = np.array([self._runner.input_batch.requests[slot].computed - 1 for slot in slots], np.int32)
        places = last if self._top_k else last + ahead
        spans = [
            Span(row, 1, place, slot)
            for row, (slot, place) in enumerate(zip(slots, places.tolist(), strict=True))
        ]
        rows = self._runner.input_batch.rows(spans, [0] * len(slots))
        if not self._top_k:
            return self._writing_pass(rows)
        self._positions[: len(slots)] = self._runner.kernels.array(last + ahead)
        return self._reusing_pass(
            replace(rows, longest=first_longest)
        )  # which says whether there are top-k indices

    def _draw(self, states: A, slots: list[int], ahead: int) -> Tensor:
        """Penalties and grammars are left out: a draft that breaks them is merely rejected."""
        logits = self._runner.model.head.logits(states)
        logits[:, self._runner.text_tokens :].fill_(-torch.inf)
        return self._runner.kernels.sample(logits, self._runner.input_batch.sampling_metadata(slots, ahead))

    def _write(self, rows: ForwardBatch[A]) -> A:
        states, topk_indices = self._forward(rows, None)
        if self._top_k and topk_indices is not None:
            self._all_topk_indices[: len(topk_indices)] = topk_indices
        return states

    def _reuse(self, rows: ForwardBatch[A]) -> A:
        count = len(rows.positions)
        topk_indices = self._topk_indices[:count] if rows.longest > self._top_k else None
        return self._forward(rows, Reuse(topk_indices, self._positions[:count]))[0]

    def _forward(self, rows: ForwardBatch[A], reuse: Reuse[A] | None) -> tuple[A, A | None]:
        count = len(rows.positions)
        rows = replace(rows, tokens=self._tokens[:count])
        return self._runner.model.forward_draft(rows, self._states[:count], self._runner.cache, reuse)
