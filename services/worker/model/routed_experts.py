"""The layers note which experts each row chose, and the notes travel with the step's rows."""

from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor

from fourstroke.worker.distributed.group_coordinator import as_tensor
from fourstroke.worker.kernels.interface import A, ExpertsOperator, ForwardBatch

_CHOICES = "routed experts"


def note_choices(rows: ForwardBatch[A], ids: Tensor) -> None:
    """`ids` is [rows, layers, chosen], for the expert layers after those that have been noted."""
    rows.memo.setdefault(_CHOICES, []).append(ids)


def gather_choices(rows: ForwardBatch[A]) -> Tensor:
    """[rows, expert layers so far, chosen] int32."""
    return torch.cat(rows.memo[_CHOICES], dim=1)


class ChoiceCollector(Generic[A]):
    """Calls the experts, and keeps what they chose. Under data parallelism a layer may take several calls."""

    def __init__(self, experts: ExpertsOperator[A]) -> None:
        self._experts = experts
        self._choices: list[A] = []

    def __call__(self, x: A) -> A:
        return self._experts(x, self._choices)

    def around(
        self, layer: Callable[[A, ForwardBatch[A]], A], first_own_row: Callable[[ForwardBatch[A]], int]
    ) -> Callable[[A, ForwardBatch[A]], A]:
        """The layer that calls this collector, which now also notes the choices of this rank's rows."""

        def noting(x: A, rows: ForwardBatch[A]) -> A:
            output, first = layer(x, rows), first_own_row(rows)
            calls, self._choices = list(map(as_tensor, self._choices)), []
            every = torch.cat(calls) if len(calls) > 1 else calls[0]
            note_choices(rows, every[first : first + len(x), None])
            return output

        return noting
