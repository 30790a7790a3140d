"""The real worker, except that each transfer halts halfway, so that kills fall on it.

Meanwhile a store's entries are torn, and the file that the argument names exists.
"""

import sys
import time
from pathlib import Path

from fourstroke.cli.main import main
from fourstroke.worker.runner.offloader import BlockMover

HALT_SECONDS = 0.02


def halting(move, tears):
    def slow_move(mover, blocks, entries, keys):
        if tears:
            mover._entries[entries, : mover._entries.shape[1] // 2] = -1
        (sign := Path(sys.argv[1])).touch()
        time.sleep(HALT_SECONDS)
        sign.unlink()
        return move(mover, blocks, entries, keys)

    return slow_move


if __name__ == "__main__":
    BlockMover.store, BlockMover.load = halting(BlockMover.store, True), halting(BlockMover.load, False)
    main(["worker"])
