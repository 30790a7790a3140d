"""The rules of every request in the batch, applied to one step's logits.

All state is on the host and is a function of the token log. Each kind of rule costs one upload and a fixed
number of elementwise launches, so nothing waits for the device and no row depends on another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.failures import NO_TOKEN_LEFT
from fourstroke.common.tokens import unpack_ids
from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Batch
from fourstroke.worker.runner.logits_processors.grammars import Grammars
from fourstroke.worker.runner.logits_processors.masks import Mask, keep_only, set_bits
from fourstroke.worker.runner.logits_processors.matcher import Matcher
from fourstroke.worker.runner.logits_processors.penalties import Penalties, penalise
from fourstroke.worker.runner.logits_processors.thinking_budget import Reasoning
from fourstroke.worker.runner.logits_processors.token_filter import TokenFilter


@dataclass
class _RequestProcessors:
    end_tokens: Sequence[int] = ()
    owed_tokens: int = 0  # still to be generated before the request may end
    penalties: Penalties | None = None
    matcher: Matcher | None = None
    token_filter: TokenFilter | None = None
    reasoning: Reasoning | None = None  # until it is over
    rule_names: Sequence[str] = ()  # of those that bar tokens throughout
    error: str = ""

    def goes_on_after(self, token: int) -> bool:
        return token not in self.end_tokens


@dataclass
class _Rows:
    """One request's rows of logits."""

    slot: int
    processors: _RequestProcessors
    first: int
    offered: int  # drafts
    drafts: list[int]  # those that the processors can see past
    forced: Mapping[int, Sequence[int]]  # the only tokens that the thinking budget leaves, by row
    masked: bool  # whether each row gets a mask, which then holds min_tokens too

    @classmethod
    def of(cls, slot: int, processors: _RequestProcessors, first: int, offered: Sequence[int]) -> "_Rows":
        drafts = list(takewhile(processors.goes_on_after, offered))
        try:
            forced = processors.reasoning.force(drafts) if processors.reasoning else {}
        except Exception as error:
            forced, processors.error = {}, _describe(error)
        masked = bool(processors.matcher or processors.token_filter or forced)
        return cls(slot, processors, first, len(offered), drafts, forced, masked)

    def fill(self, masks: Mask) -> None:
        processors = self.processors
        try:
            if processors.matcher:
                del self.drafts[processors.matcher.fill(masks, self.drafts, processors.owed_tokens) :]
            if processors.token_filter or self.forced:
                self._narrow_all(masks)
        except Exception as error:
            processors.error = _describe(error)
            masks.fill(0xFF)  # the rows are still sampled, and their tokens dropped

    def _narrow_all(self, masks: Mask) -> None:
        """A dead end after a draft is left for the step in which that draft stands."""
        for ahead in range(1 + len(self.drafts)):
            self._narrow(masks[ahead], ahead)
            if masks[ahead].any():
                continue
            if not ahead:
                raise ValueError(f"{NO_TOKEN_LEFT} {' and '.join(self._binding_rules())}.")
            del self.drafts[ahead - 1 :]
            masks[ahead:].fill(0xFF)
            return

    def _narrow(self, mask: Mask, ahead: int) -> None:
        processors = self.processors
        if ahead in self.forced:
            keep_only(mask, self.forced[ahead])
            return
        if processors.token_filter:
            processors.token_filter.narrow(mask, self.drafts[:ahead])
        if ahead < processors.owed_tokens and not processors.matcher:
            set_bits(mask, processors.end_tokens, False)

    def _binding_rules(self) -> list[str]:
        if 0 in self.forced:
            return ["thinking_token_budget", "the grammar"]
        return [*self.processors.rule_names, *["min_tokens"] * (self.processors.owed_tokens > 0)]


class Applied(NamedTuple):
    failures: dict[int, str]  # by slot
    refused: list[int]  # rows that were left as they are, so that the drafts in them must not stand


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
        sampling = request.sampling
        limited = sampling.min_tokens or sampling.HasField("thinking_budget")
        if limited or _rule_names(sampling) or Penalties.wanted_by(request):
            try:
                self._by_slot[slot] = self._rebuild(request, output)
            except Exception as error:
                self._by_slot[slot] = _RequestProcessors(error=_describe(error))

    def remove(self, slot: int) -> None:
        self._by_slot.pop(slot, None)

    def update(self, batch: Batch) -> None:
        for slot in batch.vacated_slots:
            self.remove(slot)
        for arrival in batch.arrivals:
            self.add(arrival.slot, arrival.request, unpack_ids(arrival.output))

    def apply(self, logits: Tensor, drafts: Mapping[int, Sequence[int]]) -> Applied:
        """Change float32 logits in place. Each slot has a row, and one for what would follow each draft."""
        if not self._by_slot:
            return Applied({}, [])
        runs, row = [], 0
        for slot, own in drafts.items():
            if processors := self._by_slot.get(slot):
                runs.append(_Rows.of(slot, processors, row, own))
            row += 1 + len(own)
        if sound := [run for run in runs if not run.processors.error]:
            self._apply_penalties(logits, sound)
            self._apply_min_tokens(logits, sound)
            self._apply_masks(logits, sound)
        return Applied(
            {run.slot: run.processors.error for run in runs if run.processors.error},
            [run.first + 1 + len(run.drafts) for run in runs if len(run.drafts) < run.offered],
        )

    def advance(self, slot: int, tokens: Sequence[int]) -> str:
        """Take in the tokens that stand. Returns why the request has failed, if it has."""
        if (processors := self._by_slot.get(slot)) is None:
            return ""
        processors.owed_tokens -= len(tokens)
        try:
            for token in tokens:
                if processors.penalties:
                    processors.penalties.advance(token)
                if processors.matcher:
                    processors.matcher.advance([token])
            if processors.token_filter:
                processors.token_filter.advance(tokens)
            if processors.reasoning:
                processors.reasoning.advance(tokens)
                if processors.reasoning.is_over:
                    processors.reasoning = None
        except Exception as error:
            processors.error = processors.error or _describe(error)
        return processors.error

    def _rebuild(self, request: Request, output: Sequence[int]) -> _RequestProcessors:
        end_tokens = sorted({token for token in request.end_tokens if token < self._vocab_size})
        sampling, grammars = request.sampling, self._grammars
        processors = _RequestProcessors(end_tokens, sampling.min_tokens - len(output))
        processors.rule_names = _rule_names(sampling)
        if processors.owed_tokens > 0 and self._covers_all_text(end_tokens):
            raise ValueError("min_tokens cannot be met, because every token is a stop token.")
        if Penalties.wanted_by(request):
            processors.penalties = Penalties(request, output)
            tokens = processors.penalties.table.tokens
            if len(outside := tokens[(tokens < 0) | (tokens >= self._vocab_size)]):
                raise ValueError(f"Token {outside[0]} is outside the vocabulary of {self._vocab_size}.")
        if sampling.grammar:
            processors.matcher = grammars.start(request, end_tokens)
            processors.matcher.advance(output)
        if sampling.allowed_token_ids or sampling.bad_words:
            processors.token_filter = TokenFilter(sampling, output, self._text_tokens, grammars.mask_bytes)
        if sampling.HasField("thinking_budget"):
            # A grammar lets no tag stand inside a character.
            continuations = grammars.continuations if sampling.grammar else ()
            processors.reasoning = Reasoning(sampling.thinking_budget, grammars.spell, continuations)
            processors.reasoning.advance(output)
        return processors

    def _covers_all_text(self, tokens: Sequence[int]) -> bool:
        # The first test spares ordinary requests the reading of the tokenizer.
        return 2 * len(tokens) >= self._vocab_size and set(tokens).issuperset(range(self._text_tokens))

    @cached_property
    def _text_tokens(self) -> int:
        return min(self._vocab_size, self._checkpoint.count_text_tokens())

    def _apply_penalties(self, logits: Tensor, runs: list[_Rows]) -> None:
        tables = {
            row: table
            for run in runs
            if run.processors.penalties
            for row, table in enumerate(run.processors.penalties.tables(run.drafts), run.first)
        }
        if tables:
            places = self._upload_places({row: table.tokens for row, table in tables.items()})
            terms = self._upload(np.concatenate([table.terms for table in tables.values()]))
            logits.put_(places, penalise(logits.take(places), terms))

    def _apply_min_tokens(self, logits: Tensor, runs: list[_Rows]) -> None:
        barred = {
            run.first + ahead: np.array(run.processors.end_tokens, np.int64)
            for run in runs
            if not run.masked
            for ahead in range(min(run.processors.owed_tokens, 1 + len(run.drafts)))
        }
        if barred:
            places = self._upload_places(barred)
            logits.put_(places, logits.new_full(places.shape, -torch.inf))

    def _apply_masks(self, logits: Tensor, runs: list[_Rows]) -> None:
        if not (runs := [run for run in runs if run.masked]):
            return
        rows = [run.first + ahead for run in runs for ahead in range(1 + len(run.drafts))]
        masks = self._grammars.fill_masks([(1 + len(run.drafts), run.fill) for run in runs])
        barred = ((self._upload(masks).unsqueeze(-1) & self._bits) == 0).flatten(1)[:, : self._vocab_size]
        index = self._upload(np.array(rows, np.int64))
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


def _rule_names(sampling: Sampling) -> list[str]:
    rules = {
        "allowed_token_ids": sampling.allowed_token_ids,
        "bad_words": sampling.bad_words,
        "the grammar": sampling.grammar,
    }
    return [name for name, rule in rules.items() if rule]


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError) else f"The sampling rules failed: {error!r}."
