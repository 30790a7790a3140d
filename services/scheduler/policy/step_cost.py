"""Learns how long a worker group's steps take, from the work in them."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from operator import mul
from statistics import median
from typing import NamedTuple

from fourstroke.scheduler.policy.least_squares import fit_non_negative

KINDS_KEPT = 32  # of steps with a prefill, and as many again of those without
STEPS_AVERAGED = 8  # of each kind
DECODE_STEPS_BETWEEN_FITS = 8
LATEST_PREFILLS = 5


class StepWork(NamedTuple):
    """What a step's time depends on. A pair is a row and one position of its history."""

    decode_rows: float = 0  # with their drafts
    decode_pairs: float = 0
    draft_passes: float = 0
    prefills: float = 0  # 1 if there is any: even a short chunk reads most experts
    prefill_rows: float = 0
    prefill_pairs: float = 0

    @classmethod
    def slowest(cls, lanes: Iterable["StepWork"]) -> "StepWork":
        """A group's lanes step together, so each waits for the one with the most to do."""
        return cls(*map(max, zip(*lanes, strict=True)))


def count_pairs(start: int, rows: int) -> int:
    return rows * start + rows * (rows + 1) // 2


@dataclass
class MeanStep:
    work: StepWork
    seconds: float
    steps: int = 1

    def add(self, work: StepWork, seconds: float) -> None:
        self.steps = min(self.steps + 1, STEPS_AVERAGED)
        self.work = StepWork(
            *(old + (new - old) / self.steps for old, new in zip(self.work, work, strict=True))
        )
        self.seconds += (min(seconds, 3 * self.seconds) - self.seconds) / self.steps  # a stall is not a cost


class StepCost:
    """A linear model. It is fitted to one mean for each kind of step, so common kinds erase no rare one."""

    def __init__(self) -> None:
        self.pairs_per_second = 0.0  # the most that a prefill has reached
        self._decoding: dict[tuple[int, ...], MeanStep] = {}  # by kind, least recently seen first
        self._prefilling: dict[tuple[int, ...], MeanStep] = {}
        self._latest: deque[tuple[StepWork, float]] = deque(maxlen=LATEST_PREFILLS)
        self._weights: list[float] = []
        self._steps_to_fit = 0

    @property
    def known(self) -> bool:
        return bool(self._decoding or self._prefilling)

    @property
    def knows_prefills(self) -> bool:
        return bool(self._prefilling)

    def estimate(self, work: StepWork) -> float:
        """In seconds. At least one step must have been learnt."""
        if self._steps_to_fit <= 0:
            self._fit()
        return float(sum(map(mul, self._weights, (1, *work))))

    def optimism(self) -> float:
        """The latest prefills' estimates over what they took. No machine is linear, and some get busy."""
        return median(self.estimate(work) / seconds for work, seconds in self._latest) or 1.0

    def learn(self, work: StepWork, seconds: float) -> None:
        if work.prefills:
            self.pairs_per_second = max(self.pairs_per_second, work.prefill_pairs / seconds)
            self._latest.append((work, seconds))
        means, kind = self._prefilling if work.prefills else self._decoding, _kind(work)
        if mean := means.pop(kind, None):
            mean.add(work, seconds)
        means[kind] = mean or MeanStep(work, seconds)
        if len(means) > KINDS_KEPT:
            del means[next(iter(means))]
        self._steps_to_fit = self._steps_to_fit - 1 if mean and not work.prefills else 0

    def _fit(self) -> None:
        """Errors count relative to a step's time, or long prefills would drown the decodes."""
        means = [*self._decoding.values(), *self._prefilling.values()]
        self._weights = fit_non_negative(
            [[term * mean.steps**0.5 / mean.seconds for term in (1, *mean.work)] for mean in means],
            [mean.steps**0.5 for mean in means],
        )
        self._steps_to_fit = DECODE_STEPS_BETWEEN_FITS


def _kind(work: StepWork) -> tuple[int, ...]:
    if work.prefills:
        history = work.prefill_pairs / work.prefill_rows
        return _octave(work.prefill_rows), _octave(history) // 2, _octave(work.decode_rows) // 2
    history = work.decode_pairs / work.decode_rows
    return _octave(work.decode_rows**2), _octave(history) // 2, int(work.draft_passes)


def _octave(amount: float) -> int:
    return int(amount).bit_length()
