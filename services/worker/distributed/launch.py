"""The processes of a group: torchrun's, or else children of each machine's first rank. Needs no torch."""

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

# A machine's first rank sets these two for its children.
STORE_VARIABLE = "FOURSTROKE_RANK_STORE"
PARENT_VARIABLE = "FOURSTROKE_RANK_PARENT"
READY_VARIABLE = "FOURSTROKE_RANK_READY"  # a file that `serve --headless` waits for
PR_SET_PDEATHSIG = 1
DYING_SECONDS = 60  # a process that is stuck in a driver may never end


@dataclass(frozen=True)
class Seat:
    """This process's place in its group."""

    parallel: ParallelConfig
    rank: int = 0
    local_rank: int = 0
    given: bool = False  # something else has started this machine's ranks

    @classmethod
    def take(cls, parallel: ParallelConfig) -> "Seat":
        """Must come before torch loads, which reads the number of threads."""
        if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
            if parallel.ranks > 1:
                os.environ.setdefault("OMP_NUM_THREADS", str(max(_count_cores() // parallel.local_ranks, 1)))
            return cls(parallel, parallel.machine.ranks[0] if parallel.machine else 0)
        if (started := int(os.environ["WORLD_SIZE"])) != parallel.ranks:
            raise StartupError(
                f"torchrun started {started} ranks, but the tensor-, pipeline- and data-parallel sizes "
                f"multiply to {parallel.ranks}."
            )
        if PARENT_VARIABLE in os.environ:
            _depend_on_parent()
        elif parallel.machine:
            raise StartupError(
                "torchrun has placed the ranks already: leave out either it, or fourstroke's own --nnodes "
                "and --data-parallel-size-local."
            )
        return cls(parallel, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), given=True)


class Children:
    """A machine's ranks after its first. They find their flags in the environment."""

    def __init__(self, seat: Seat, store: str | None = None) -> None:
        """Without the `store` of several machines, they find each other through a private file."""
        self._files = ExitStack()
        self.store = store or self._private_file()
        count = seat.parallel.local_ranks
        common = {STORE_VARIABLE: self.store, PARENT_VARIABLE: str(os.getpid())}
        common |= {"WORLD_SIZE": str(seat.parallel.ranks), "LOCAL_WORLD_SIZE": str(count)}
        self.processes = {
            rank: subprocess.Popen(
                [sys.executable, "-m", "fourstroke", "worker"],
                env={**os.environ, **common, "RANK": str(rank), "LOCAL_RANK": str(rank - seat.rank)},
                stdin=subprocess.DEVNULL,
            )
            for rank in range(seat.rank + 1, seat.rank + count)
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

    def _private_file(self) -> str:
        if sys.platform == "linux":  # a file with no name cannot be left behind
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            return f"/proc/{os.getpid()}/fd/{file.fileno()}"
        return self._files.enter_context(tempfile.NamedTemporaryFile()).name


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _depend_on_parent() -> None:
    """It alone answers Ctrl-C. Linux ends this process with it, even one that is stuck or suspended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.environ[PARENT_VARIABLE] != str(os.getppid()):  # it has gone already
            sys.exit(1)
