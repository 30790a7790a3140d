"""Opens the checkpoint that a worker serves, building the demo model if no other is named."""

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.rpc.identity import fingerprint_weights, identify
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.tools.demo import ensure_demo


def open_checkpoint(settings: WorkerSettings) -> Checkpoint:
    if settings.model is None:
        ensure_demo(settings)
    return Checkpoint.open(settings)


def identify_with_weights(checkpoint: Checkpoint, settings: WorkerSettings) -> Identity:
    identity = identify(checkpoint)
    dummy = settings.load_format == "dummy"
    identity.weights = "dummy" if dummy else fingerprint_weights(checkpoint.weight_files())
    return identity
