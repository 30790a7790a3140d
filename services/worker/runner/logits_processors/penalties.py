"""Logit bias and the three penalties, kept as a sparse table of the tokens that they touch."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.v1.request_pb2 import Request

_BIAS, _REPETITION, _SHIFT = range(3)
_NEUTRAL = np.array([0, 1, 0], np.float32)
_LARGEST_LOGIT = 1e30  # so that no penalty, however extreme, makes a logit infinite


class PenaltyTable(NamedTuple):
    tokens: NDArray[np.int64]  # sorted
    terms: NDArray[np.float32]  # [tokens, 3]


class Penalties:
    def __init__(self, request: Request, output: Sequence[int]) -> None:
        sampling = request.sampling
        self._repetition = sampling.repetition_penalty or 1.0
        self._frequency, self._presence = sampling.frequency_penalty, sampling.presence_penalty
        bias = sampling.logit_bias
        if not all(map(math.isfinite, (self._repetition, self._frequency, self._presence, *bias.values()))):
            raise ValueError("Penalties and logit_bias must be finite numbers.")
        self._penalised = self._repetition != 1 or bool(self._frequency or self._presence)
        self._counts = Counter(output if self._penalised else ())
        # The repetition penalty counts the prompt too; the other two count only the output.
        prompt = np.unique(np.frombuffer(request.prompt if self._repetition != 1 else b"", "<i4"))
        tokens = np.union1d(prompt, np.array([*bias, *self._counts], np.int64))
        self.table = PenaltyTable(tokens, terms := np.tile(_NEUTRAL, (len(tokens), 1)))
        terms[tokens.searchsorted(list(bias)), _BIAS] = list(bias.values())
        terms[tokens.searchsorted(prompt), _REPETITION] = self._repetition
        for token, count in self._counts.items():
            self._penalise(self.table, token, count)

    @staticmethod
    def wanted_by(request: Request) -> bool:
        sampling = request.sampling
        return sampling.repetition_penalty not in (0, 1) or bool(
            sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias
        )

    def advance(self, token: int) -> None:
        if self._penalised:
            self._counts[token] += 1
            self.table = self._penalise(self.table, token, self._counts[token])

    def tables(self, drafts: Sequence[int]) -> Iterator[PenaltyTable]:
        """The table for the next token, and then as it would be after each draft."""
        yield (table := self.table)
        for number, draft in enumerate(drafts, 1):
            if self._penalised:
                count = self._counts[draft] + drafts[:number].count(draft)
                table = self._penalise(PenaltyTable(table.tokens, table.terms.copy()), draft, count)
            yield table

    def _penalise(self, table: PenaltyTable, token: int, count: int) -> PenaltyTable:
        """Changes `table` itself if it has the token."""
        place = table.tokens.searchsorted(token)
        if place == len(table.tokens) or table.tokens[place] != token:
            table = PenaltyTable(
                np.insert(table.tokens, place, token), np.insert(table.terms, place, _NEUTRAL, axis=0)
            )
        table.terms[place, _REPETITION] = self._repetition
        table.terms[place, _SHIFT] = self._frequency * count + self._presence
        return table


def penalise(logits: Tensor, terms: Tensor) -> Tensor:
    """[n] logits under their [n, 3] terms, in vLLM's order. One that is already -inf stays so."""
    biased, repetition = logits + terms[:, _BIAS], terms[:, _REPETITION]
    penalised = torch.where(biased > 0, biased / repetition, biased * repetition) - terms[:, _SHIFT]
    return torch.where(logits.isinf(), logits, penalised.clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT))
