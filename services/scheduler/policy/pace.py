"""How much prefill a step may hold while streams wait for its tokens."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from fourstroke.scheduler.policy.step_cost import StepCost, StepWork, count_pairs

Pace = float | Literal["auto", "off"]  # seconds between a stream's tokens

AUTO_SLOWDOWN = 8  # times a step without prefill, so that decodes take an eighth of the time
AUTO_LEAST_SECONDS = 0.4  # a shorter pause is not worth slowing a prompt for
LEAST_PREFILL_SHARE = 0.25  # of a step's time, also if the pace is then missed
LEAST_PREFILL_ROWS = 8


@dataclass
class PrefillBudget:
    """What is left of one lane's step."""

    rows: int
    seconds: float = inf
    pairs: float = inf
    row_seconds: float = 0
    pair_seconds: float = 0

    def half(self) -> "PrefillBudget":
        return replace(self, rows=(self.rows + 1) // 2, seconds=self.seconds / 2, pairs=self.pairs / 2)

    def affords(self, start: int, wanted: int) -> int:
        """How many of the rows from position `start` on."""

        def exceeds(rows: int) -> bool:
            pairs = count_pairs(start, rows)
            return pairs > self.pairs or rows * self.row_seconds + pairs * self.pair_seconds > self.seconds

        return bisect_right(range(1, min(wanted, self.rows) + 1), False, key=exceeds)

    def part_spent(self, whole: "PrefillBudget") -> float:
        """Of the `whole` that this once was, by whichever limit is nearest."""
        limits = (self.rows, whole.rows), (self.seconds, whole.seconds), (self.pairs, whole.pairs)
        return max((1 - max(left, 0) / limit for left, limit in limits if 0 < limit < inf), default=0)

    def spend(self, start: int, rows: int) -> None:
        pairs = count_pairs(start, rows)
        self.rows -= rows
        self.pairs -= pairs
        self.seconds -= rows * self.row_seconds + pairs * self.pair_seconds


def paced_budget(pace: Pace, cost: StepCost, decodes: StepWork, rows: int, stages: int) -> PrefillBudget:
    """For a step that also holds `decodes`. A token takes one step for each of a pipeline's `stages`."""
    if pace == "off" or not cost.knows_prefills:
        return PrefillBudget(rows)
    if pace == "auto":
        step = max(AUTO_LEAST_SECONDS / stages, AUTO_SLOWDOWN * cost.estimate(decodes))
    else:
        step = pace / stages
    empty = decodes._replace(prefills=1)
    fixed = cost.estimate(empty)
    optimism = cost.optimism()
    step = max(step, fixed / (1 - LEAST_PREFILL_SHARE) / optimism)
    return PrefillBudget(
        rows,
        seconds=step * optimism - fixed,
        # Short prompts say little about long histories, so those are approached by doubling.
        pairs=2 * cost.pairs_per_second * step,
        row_seconds=cost.estimate(empty._replace(prefill_rows=1)) - fixed,
        pair_seconds=cost.estimate(empty._replace(prefill_pairs=1)) - fixed,
    )
