"""The processes of a group: those that torchrun has started, or else children of rank 0. Needs no torch."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.parallel import ParallelConfig

STORE_VARIABLE = "FOURSTROKE_RANK_STORE"  # set by rank 0 for its children
PR_SET_PDEATHSIG = 1
DYING_SECONDS = 60  # a process that is stuck in a driver may never end


@dataclass(frozen=True)
class Seat:
    """This process's place in its group."""

    parallel: ParallelConfig
    rank: int = 0
    local_rank: int = 0
    given: bool = False  # something else has started all the ranks

    @classmethod
    def take(cls, parallel: ParallelConfig) -> "Seat":
        """Must come before torch loads, which reads the number of threads."""
        if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
            if parallel.ranks > 1:
                os.environ.setdefault("OMP_NUM_THREADS", str(max(_count_cores() // parallel.ranks, 1)))
            return cls(parallel)
        if (started := int(os.environ["WORLD_SIZE"])) != parallel.ranks:
            raise StartupError(
                f"torchrun started {started} ranks, but the tensor-, pipeline- and data-parallel sizes "
                f"multiply to {parallel.ranks}."
            )
        if STORE_VARIABLE in os.environ:
            _depend_on_parent()
        return cls(parallel, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), given=True)


class Children:
    """Ranks from 1 on. They find their flags in the environment, and each other through a private file."""

    def __init__(self, ranks: int) -> None:
        self._files = ExitStack()
        if sys.platform == "linux":  # a file with no name cannot be left behind
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self.store = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        else:
            self.store = self._files.enter_context(tempfile.NamedTemporaryFile()).name  # noqa: SIM115
        common = {STORE_VARIABLE: self.store, "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        self.processes = {
            rank: subprocess.Popen(
                [sys.executable, "-m", "fourstroke", "worker"],
                env={**os.environ, **common, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
            )
            for rank in range(1, ranks)
        }

    def fate(self, rank: int) -> str:
        """Waits for it."""
        status = self.processes[rank].wait()
        return (
            f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )

    def kill(self) -> None:
        """Waits until they are gone, since the next group needs the GPU memory that they hold till then."""
        for process in self.processes.values():
            process.kill()
        deadline = time.monotonic() + DYING_SECONDS
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        self._files.close()


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _depend_on_parent() -> None:
    """Rank 0 alone answers Ctrl-C. Linux ends this process with it, even one that is stuck or suspended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if not os.environ[STORE_VARIABLE].startswith(f"/proc/{os.getppid()}/"):  # it has gone already
            sys.exit(1)
