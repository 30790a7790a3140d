"""Replays the phases of a step from CUDA graphs. Where there are none, a phase is a plain call."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fourstroke.worker.device.stream import Stream
from fourstroke.worker.kernels.interface import Span

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024, 1536, 2048)
# Times top_k. The first needs no indexer, and a shorter bound means fewer rounds of scoring and selecting.
GRAPH_LENGTHS = (1, 16, 128)
MOST_PADDED_ROWS = 256  # a data-parallel rank with more takes longer than launching a step from Python does


class PhaseShape(NamedTuple):
    """All that a phase's launches depend on. A graph knows only its rows and their longest history."""

    rows: int
    longest: int = 0
    widest: int = 0  # the most rows that any data-parallel rank has
    spans: Sequence[Span] = ()
    wanted: Sequence[Span] = ()
    dp_rows: Sequence[int] = ()  # each rank's, if they are not to be padded alike


class Phase:
    """A part of the step that reads and writes only buffers that never move."""

    def __init__(self, run: Callable[[PhaseShape], None], most_rows: int, lengths: Sequence[int]) -> None:
        self.run = run
        self.most_rows = most_rows
        self.sizes = _steps_up_to(GRAPH_ROWS, min(most_rows, GRAPH_ROWS[-1]))
        self.lengths = lengths
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}

    def padded(self, rows: int) -> int:
        if self.graphs and rows <= self.sizes[-1]:
            return self.sizes[bisect_left(self.sizes, rows)]
        return rows

    def __call__(self, shape: PhaseShape) -> None:
        rows = max(shape.rows, shape.widest)  # so that all data-parallel ranks replay one graph, or none
        if self.graphs and rows <= self.sizes[-1] and not shape.dp_rows:
            self.graphs[self.padded(rows), self.lengths[bisect_left(self.lengths, shape.longest)]]()
        else:
            self.run(shape)


class Carried:
    """A result that one phase leaves for another. Between graphs it is copied into a fixed buffer."""

    def __init__(self, value: Tensor, fixed: bool) -> None:
        self.value = value
        self._fixed = fixed

    def put(self, value: Tensor) -> None:
        if self._fixed:
            self.value[: len(value)] = value
        else:
            self.value = value


class GraphRunner:
    def __init__(self, stream: Stream, enabled: bool, top_k: int | None, context: int) -> None:
        self.enabled = enabled
        self.most_padded_rows = MOST_PADDED_ROWS if enabled else 1
        self.phases: list[Phase] = []
        self._stream = stream
        self._lengths = _steps_up_to([top_k * times for times in GRAPH_LENGTHS] if top_k else [], context)

    def phase(self, run: Callable[[PhaseShape], None], most_rows: int, attends: bool = False) -> Phase:
        self.phases.append(Phase(run, most_rows, self._lengths if attends else [0]))
        return self.phases[-1]

    def carried(self, most_rows: int, *shape: int, dtype: torch.dtype = torch.int32) -> Carried:
        zeros = torch.zeros(most_rows if self.enabled else 1, *shape, dtype=dtype, device=self._stream.place)
        return Carried(zeros, self.enabled)

    def shapes(self) -> list[tuple[Phase, int, int]]:
        """Each graph's phase, rows and length. The largest go first, and the rest fit into what they free."""
        keys = [
            (phase, size, length) for phase in self.phases for size in phase.sizes for length in phase.lengths
        ]
        return sorted(keys, key=lambda key: key[1:], reverse=True)

    def capture(self, pet: Callable[[], None]) -> int:
        """Returns the number of graphs. `pet` is called for each."""
        if not self.enabled:
            return 0

        def run(phase: Phase, size: int, length: int) -> None:
            pet()
            phase.run(PhaseShape(size, length))

        keys = self.shapes()
        replays = self._stream.capture([partial(run, *key) for key in keys])
        for (phase, size, length), replay in zip(keys, replays, strict=True):
            phase.graphs[size, length] = replay
        return len(keys)


def _steps_up_to(steps: Sequence[int], last: int) -> list[int]:
    return [*(step for step in steps if step < last), last]
