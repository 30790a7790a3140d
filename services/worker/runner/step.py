"""A step is one batch for the runner, and where its result goes."""

from collections.abc import Callable
from dataclasses import dataclass

from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.worker_pb2 import Batch


@dataclass(frozen=True)
class Step:
    batch: Batch
    reply: Callable[[Report], None]  # only a pipeline's last stage replies
