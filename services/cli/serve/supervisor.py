"""Restarts children that die or freeze, gives up when that keeps failing, and stops them in order."""

import contextlib
import logging
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

from fourstroke.cli.serve.banner import show_banner
from fourstroke.cli.serve.child_group import ChildGroup
from fourstroke.cli.serve.probes import gateway_is_ready, redis_answers
from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.errors import StartupError
from fourstroke.worker.distributed.launch import DYING_SECONDS

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
PROBE_SECONDS = 1
MAX_FAILURES = 6  # in a row, with the server never ready in between
EXIT_SECONDS = 2  # between SIGTERM and SIGKILL


@dataclass
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    redis_socket: Path | None = None  # if it is a Redis
    process: "subprocess.Popen[bytes] | None" = None
    failures: int = 0
    start_at: float = 0
    responded_at: float = 0


class Supervisor:
    def __init__(self, group: ChildGroup, children: list[Child], settings: ServeSettings) -> None:
        self._group = group
        self._children = children
        self._settings = settings
        self._signals: list[int] = []
        self._was_ready = False

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, self._note_signal)
        try:
            self._keep_running()
            self._drain()
        finally:
            self._stop()

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals.append(number)

    def _keep_running(self) -> None:
        probed_at = 0.0
        while not self._signals:
            for child in self._children:
                self._tend(child)
            recovering = not self._was_ready or any(child.failures for child in self._children)
            if (
                recovering
                and all(
                    child.process and self._responds(child, child.process.pid) for child in self._children
                )
                and self._is_ready()
            ):
                self._note_ready()
            if time.monotonic() - probed_at > PROBE_SECONDS:
                self._end_frozen()
                probed_at = time.monotonic()
            time.sleep(POLL_SECONDS)

    def _is_ready(self) -> bool:
        return gateway_is_ready(self._settings)

    def _announce(self) -> None:
        show_banner(self._settings)

    def _note_ready(self) -> None:
        if self._was_ready:
            log.info("Serving again")
        else:
            self._announce()
        self._was_ready = True
        for child in self._children:
            child.failures = 0

    def _tend(self, child: Child) -> None:
        now = time.monotonic()
        if child.process is None:
            if now >= child.start_at and not self._awaits_ranks(child, now):
                child.process, child.responded_at = self._group.spawn(child.command, child.environment), now
            return
        if (status := child.process.poll()) is None:
            return
        if status == StartupError.EXIT_STATUS and not self._was_ready:
            sys.exit(status)  # the child has said why
        fate = (
            f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        if status == -signal.SIGKILL and child.name == "worker":
            fate += ", perhaps for lack of memory"
        child.failures += 1
        if child.failures >= MAX_FAILURES:
            raise StartupError(
                f"The {child.name} {fate}. It has failed {child.failures} times in a row; giving up."
            )
        delay = 0.25 * (2 ** (child.failures - 1) - 1)
        log.warning("The %s %s; restarting it%s", child.name, fate, f" in {delay:g} s" if delay else "")
        child.process, child.start_at = None, now + delay

    def _awaits_ranks(self, child: Child, now: float) -> bool:
        """The ranks of a killed worker hold their GPUs' memory until they are gone."""
        if child.name != "worker" or not child.failures or now > child.start_at + DYING_SECONDS:
            return False
        return self._group.has_orphans([each.process.pid for each in self._children if each.process])

    def _end_frozen(self) -> None:
        """A service whose code hangs is ended by its own watchdog. That cannot help a suspended process."""
        for child in self._children:
            if child.process is None:
                continue
            if self._responds(child, child.process.pid):
                child.responded_at = time.monotonic()
            elif time.monotonic() - child.responded_at > self._settings.hang_timeout:
                log.warning("The %s has been frozen for %g s", child.name, self._settings.hang_timeout)
                child.process.kill()

    @staticmethod
    def _responds(child: Child, pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                return False
        return child.redis_socket is None or redis_answers(child.redis_socket)

    def _drain(self) -> None:
        """The gateway goes first, and needs the others until then. A second signal cuts that short."""
        [gateway] = [child for child in self._children if child.name == "gateway"]
        if gateway.process is None:
            return
        patient = self._signals[0] == signal.SIGTERM and self._was_ready
        gateway.process.send_signal(signal.SIGTERM if patient else signal.SIGINT)
        deadline = time.monotonic() + EXIT_SECONDS + (self._settings.shutdown_timeout if patient else 0)
        while gateway.process.poll() is None and time.monotonic() < deadline and len(self._signals) == 1:
            for child in self._children:
                if child is not gateway and patient:
                    self._tend(child)
            time.sleep(POLL_SECONDS)

    def _stop(self) -> None:
        # The scheduler goes before the others, so that it neither misses them nor keeps its lease.
        for is_first in (True, False):
            processes = [
                c.process for c in self._children if c.process and (c.name == "scheduler") == is_first
            ]
            for process in processes:
                process.terminate()
            deadline = time.monotonic() + EXIT_SECONDS
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
                process.kill()
                process.wait()
