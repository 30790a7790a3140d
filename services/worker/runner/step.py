"""A step is one batch for the runner, and where its result goes."""

from collections.abc import Callable
from dataclasses import dataclass

from fourstroke.v1.worker_pb2 import Batch, BatchResult


@dataclass(frozen=True)
class Step:
    batch: Batch
    reply: Callable[[BatchResult], None]
