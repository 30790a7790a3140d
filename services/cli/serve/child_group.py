"""A process group and a private folder, neither of which outlives this process, however it ends."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

_LONGEST_FOLDER = 80  # a socket's path has at most 104 bytes on macOS
# It leads the group and waits for its input to close, which the kernel does even after SIGKILL.
_REAPER = 'trap "" INT TERM HUP; read -r _; rm -rf -- "$1"; kill -9 0'


class ChildGroup:
    def __enter__(self) -> Self:
        parent = None if len(tempfile.gettempdir()) < _LONGEST_FOLDER - 20 else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="fourstroke-", dir=parent))
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "reaper", self.folder], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._reaper.communicate()

    def spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        """Outside the terminal's group, so that Ctrl-C reaches the supervisor alone."""
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, process_group=self._reaper.pid
        )

    def has_orphans(self, children: Collection[int]) -> bool:
        """Whether a process is left that descends from none of `children`, such as a dead worker's rank."""
        known = {self._reaper.pid, *children}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):  # it has gone meanwhile
                if os.getpgid(process.pid) != self._reaper.pid:
                    continue
                # A process shows as a zombie while its other threads are still giving back its memory.
                is_gone = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
                if not is_gone and known.isdisjoint(each.pid for each in (process, *process.parents())):
                    return True
        return False
