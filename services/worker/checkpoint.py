"""Opens the checkpoint that a worker serves, building the demo model if no other is named."""

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.tools.demo import ensure_demo


def open_checkpoint(settings: WorkerSettings) -> Checkpoint:
    if settings.model is None:
        ensure_demo()
    return Checkpoint.open(settings)
