"""Compiles all that a worker would launch on each family of GPU, in as many processes as there are cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.families import Family
from fourstroke.worker.kernels.triton.compiler import Build, build
from fourstroke.worker.kernels.triton.meta_device import Launch

MOST_PROCESSES = 16

_inherited: list[Launch] = []  # kernels cannot be pickled, so the compiling processes are forked with them


def build_all(launches: list[Launch], family: Family) -> Iterator[Build]:
    processes = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, _start_process, (launches,)) as pool:
        try:
            yield from pool.map(_build_one, range(len(launches)), [family] * len(launches))
        except BrokenProcessPool:
            raise StartupError(f"Triton's compiler crashed on a kernel for {family.name}.") from None


def _start_process(launches: list[Launch]) -> None:
    _inherited.extend(launches)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's processes would wait for work for ever if the command were killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _build_one(number: int, family: Family) -> Build:
    return build(_inherited[number], family)
