"""The rules of every request in the batch, applied to one step's logits.

All state is on the host and is a function of the token log. Each kind of rule costs one upload and a fixed
number of elementwise launches, so nothing waits for the device and no row depends on another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.v1.request_pb2 import Request
from fourstroke.worker.runner.logits_processors.grammars import Grammars
from fourstroke.worker.runner.logits_processors.matcher import Matcher
from fourstroke.worker.runner.logits_processors.penalties import Penalties, penalise


@dataclass
class _RequestProcessors:
    end_tokens: Sequence[int] = ()
    owed_tokens: int = 0  # still to be generated before the request may end
    penalties: Penalties | None = None
    matcher: Matcher | None = None
    error: str = ""


class LogitsProcessors:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._device = device
        self._grammars = Grammars(checkpoint, vocab_size)
        self._bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)
        self._by_slot: dict[int, _RequestProcessors] = {}  # by slot, for requests that have any

    def prepare(self, grammar: str) -> None:
        """Compile ahead of `add`, beside running steps. Raises ValueError with a message for the client."""
        self._grammars.prepare(grammar)

    def add(self, slot: int, request: Request, output: Sequence[int]) -> None:
        """`output` is what the request generated before a resume. A failure is reported by `apply`."""
        self.remove(slot)
        if request.sampling.grammar or request.sampling.min_tokens or Penalties.wanted_by(request):
            try:
                self._by_slot[slot] = self._rebuild(request, output)
            except Exception as error:
                self._by_slot[slot] = _RequestProcessors(error=_describe(error))

    def remove(self, slot: int) -> None:
        self._by_slot.pop(slot, None)

    def apply(self, logits: Tensor, slots: Sequence[int]) -> dict[int, str]:
        """Change float32 [len(slots), vocab_size] logits in place. Returns the slots that failed, and why."""
        rows = {row: processors for row, slot in enumerate(slots) if (processors := self._by_slot.get(slot))}
        if sound := {row: processors for row, processors in rows.items() if not processors.error}:
            self._apply_penalties(logits, sound)
            self._apply_min_tokens(logits, sound)
            self._apply_grammars(logits, sound)
        return {slots[row]: processors.error for row, processors in rows.items() if processors.error}

    def advance(self, slots: Sequence[int], tokens: Sequence[int]) -> dict[int, str]:
        """Take in the token that each slot sampled. Returns the slots that failed, and why."""
        errors = {}
        for slot, token in zip(slots, tokens, strict=True):
            if (processors := self._by_slot.get(slot)) is None:
                continue
            processors.owed_tokens -= 1
            try:
                if processors.penalties:
                    processors.penalties.advance(token)
                if processors.matcher:
                    processors.matcher.advance([token])
            except Exception as error:
                processors.error = processors.error or _describe(error)
            if processors.error:
                errors[slot] = processors.error
        return errors

    def _rebuild(self, request: Request, output: Sequence[int]) -> _RequestProcessors:
        end_tokens = sorted({token for token in request.end_tokens if token < self._vocab_size})
        processors = _RequestProcessors(end_tokens, request.sampling.min_tokens - len(output))
        if processors.owed_tokens > 0 and self._covers_all_text(end_tokens):
            raise ValueError("min_tokens cannot be met, because every token is a stop token.")
        if Penalties.wanted_by(request):
            processors.penalties = Penalties(request, output)
            tokens = processors.penalties.tokens
            if len(outside := tokens[(tokens < 0) | (tokens >= self._vocab_size)]):
                raise ValueError(f"Token {outside[0]} is outside the vocabulary of {self._vocab_size}.")
        if request.sampling.grammar:
            processors.matcher = self._grammars.start(request, end_tokens)
            processors.matcher.advance(output)
        return processors

    def _covers_all_text(self, tokens: Sequence[int]) -> bool:
        # The first test spares ordinary requests the reading of the tokenizer.
        return 2 * len(tokens) >= self._vocab_size and set(tokens).issuperset(range(self._text_tokens))

    @cached_property
    def _text_tokens(self) -> int:
        return min(self._vocab_size, self._checkpoint.count_text_tokens())

    def _apply_penalties(self, logits: Tensor, rows: dict[int, _RequestProcessors]) -> None:
        if tables := {row: processors.penalties for row, processors in rows.items() if processors.penalties}:
            places = self._upload_places({row: table.tokens for row, table in tables.items()})
            terms = self._upload(np.concatenate([table.terms for table in tables.values()]))
            logits.put_(places, penalise(logits.take(places), terms))

    def _apply_min_tokens(self, logits: Tensor, rows: dict[int, _RequestProcessors]) -> None:
        barred = {
            row: np.array(processors.end_tokens, np.int64)
            for row, processors in rows.items()
            if processors.owed_tokens > 0 and not processors.matcher
        }
        if barred:
            places = self._upload_places(barred)
            logits.put_(places, logits.new_full(places.shape, -torch.inf))

    def _apply_grammars(self, logits: Tensor, rows: dict[int, _RequestProcessors]) -> None:
        matchers = {row: processors.matcher for row, processors in rows.items() if processors.matcher}
        if not matchers:
            return
        masks = self._grammars.fill_masks(list(matchers.values()))
        for mask, (row, matcher) in zip(masks, matchers.items(), strict=True):
            try:
                matcher.settle(mask, may_end=rows[row].owed_tokens <= 0)
            except Exception as error:
                rows[row].error = _describe(error)
                mask.fill(0xFF)  # the row is still sampled, and its token dropped
        barred = ((self._upload(masks).unsqueeze(-1) & self._bits) == 0).flatten(1)[:, : self._vocab_size]
        index = self._upload(np.array(list(matchers), np.int64))
        logits.index_copy_(0, index, logits.index_select(0, index).masked_fill_(barred, -torch.inf))

    def _upload_places(self, tokens_by_row: dict[int, NDArray[np.int64]]) -> Tensor:
        """Indices into the logits taken as one flat row."""
        places = [row * self._vocab_size + tokens for row, tokens in tokens_by_row.items()]
        return self._upload(np.concatenate(places))

    def _upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":  # a copy from pageable memory would wait for the stream
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else f"The sampling rules failed: {error!r}."
