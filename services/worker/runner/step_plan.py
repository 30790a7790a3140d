"""A step as the host lays it out, and the one array in which it reaches the device."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fourstroke.worker.kernels.interface import SAMPLING_WORDS, Span
from fourstroke.worker.runner.request_state import RequestState

# The array has a line for each field, and a column for each row, sample or sampling request.
TOKEN = 0  # -1 - j stands for what the device holds: the request's last token, or its j-th draft
POSITION = 1  # if the device works it out from what was accepted, the last position that may be run
SLOT = 2
NEXT_TOKEN = 3  # what follows the row, for the draft layer; -1 - s stands for the token of sample s
SAMPLE_ROW = 4
SAMPLE_FIRST = 5  # the first sample of its request
SETTINGS = slice(6, 6 + SAMPLING_WORDS)  # of each sample
REQUEST_SLOT, REQUEST_FIRST, REQUEST_LAST, REQUEST_LIMIT = range(SETTINGS.stop, SETTINGS.stop + 4)
FIELDS = REQUEST_LIMIT + 1


class Draw(NamedTuple):
    """A request that samples: once after its last token, and once after each of its drafts."""

    request: RequestState
    slot: int
    first: int  # sample
    rows: int


@dataclass
class StepPlan:
    spans: list[Span] = field(default_factory=list)
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    next_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    sample_rows: list[int] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    drafts: int = 0  # to propose for each of the draws

    @property
    def longest(self) -> int:
        return max((span.first_position + span.rows for span in self.spans), default=1)

    def pack(
        self, width: int, settings: NDArray[np.int32], limits: NDArray[np.int32] | None
    ) -> NDArray[np.int32]:
        """[FIELDS, width], from each slot's `settings` and, if the device counts positions, its `limits`.

        A padding row has position -1. A padding request has the slot after the last, which nothing reads.
        """
        packed, rows = np.zeros((FIELDS, width), np.int32), len(self.tokens)
        packed[POSITION] = packed[REQUEST_LIMIT] = -1
        packed[REQUEST_SLOT] = len(settings)
        if self.spans:
            first_rows, counts, first_positions, slots = np.array(self.spans, np.int32).T
            packed[TOKEN, :rows], packed[NEXT_TOKEN, :rows] = self.tokens, self.next_tokens
            packed[POSITION, :rows] = np.arange(rows) + np.repeat(first_positions - first_rows, counts)
            packed[SLOT, :rows] = np.repeat(slots, counts)
            if limits is not None:
                packed[POSITION] = np.where(packed[TOKEN] < 0, limits[packed[SLOT]], packed[POSITION])
        if self.draws:
            fields = [
                (slot, first, first + count - 1, request.limit) for request, slot, first, count in self.draws
            ]
            slots, firsts, lasts, _ = packed[REQUEST_SLOT:, : len(fields)] = np.array(fields, np.int32).T
            owners, samples = np.repeat(np.arange(len(fields)), lasts - firsts + 1), len(self.sample_rows)
            packed[SAMPLE_ROW, :samples], packed[SAMPLE_FIRST, :samples] = self.sample_rows, firsts[owners]
            packed[SETTINGS, :samples] = settings[slots[owners]].T
        return packed
