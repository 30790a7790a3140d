"""The real worker, except that the tensor that its argument names never arrives, or all take their time."""

import sys
import time

from fourstroke.cli.main import main
from fourstroke.worker.loader.checkpoint_weights import CheckpointWeights

SLOW_SECONDS = 0.6


def stalling(weights, module, matrix=CheckpointWeights.matrix):
    time.sleep({module: 3600, "slow": SLOW_SECONDS}.get(sys.argv[1], 0))
    return matrix(weights, module)


if __name__ == "__main__":
    CheckpointWeights.matrix = stalling
    main(["worker", *sys.argv[2:]])
