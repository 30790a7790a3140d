"""The real worker, except that a prompt's first token can make it run out of memory or hang.

An argument adds that many seconds to its loading.
"""

import ctypes
import sys
import time
from queue import SimpleQueue

from fourstroke.cli.main import main
from fourstroke.common.tokens import unpack_ids
from fourstroke.worker import inbox
from fourstroke.worker.runner.step import Step

OUT_OF_MEMORY, HANG, HANG_WITH_GIL = 251, 252, 253
FAULTS = {
    OUT_OF_MEMORY: lambda: bytearray(1 << 60),
    HANG: lambda: time.sleep(3600),
    HANG_WITH_GIL: lambda: ctypes.PyDLL(None).sleep(3600),
}


class FaultyQueue(SimpleQueue):
    def get(self, *arguments, **keywords):
        step = super().get(*arguments, **keywords)
        if isinstance(step, Step):
            for arrival in step.batch.arrivals:
                FAULTS.get(unpack_ids(arrival.request.prompt)[0], lambda: None)()
        return step


def load_slowly(event, arguments):
    if event == "import" and arguments[0] == "fourstroke.worker.runner.startup":
        time.sleep(float(sys.argv[1]) if sys.argv[1:] else 0)


if __name__ == "__main__":
    inbox.SimpleQueue = FaultyQueue
    sys.addaudithook(load_slowly)
    main(["worker"])
