"""The shared memory of a machine's host tier: one private file, which outlives the worker."""

import fcntl
import hashlib
import mmap
import os
import secrets
import shutil
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.memory import GIB, available_host_bytes
from fourstroke.worker.config.settings import WorkerSettings


class TierFile:
    """Its first word is random, which tells it from any other. The rest is for entries."""

    def __init__(self, settings: WorkerSettings, number: int) -> None:
        """Workers with one address, as in containers that share a volume, differ in their `number`."""
        self.number = number
        self._settings = settings
        self._size = int(settings.kv_offloading_size * GIB) // 8 * 8
        place = Path(settings.kv_offloading_path)
        try:
            if not place.stat().st_nlink:  # `serve` hands on a file with no name, which cannot be left behind
                self._descriptor = os.open(place, os.O_RDWR)
                return
            address = hashlib.sha256(settings.worker_listen.encode()).hexdigest()[:12]
            path = place / f"fourstroke-{os.getuid()}-{address}-{number}"
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise StartupError(f"Cannot keep a file in {place} (--kv-offloading-path): {error}.") from None
        if os.fstat(self._descriptor).st_uid != os.getuid():
            raise StartupError(f"{path} belongs to another user: remove it, or change --kv-offloading-path.")
        os.fchmod(self._descriptor, 0o600)

    @classmethod
    def claim(cls, settings: WorkerSettings, beside: int) -> "TierFile":
        """The first that no living worker has. The machine must also have `beside` bytes for the ranks."""
        file = next(each for number in count() if (each := cls(settings, number))._lock())
        file._reserve(beside)
        return file

    def map(self) -> NDArray[np.int64]:
        return np.frombuffer(mmap.mmap(self._descriptor, self._size), np.int64)

    def _lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            return False
        return True

    def _reserve(self, beside: int) -> None:
        """A page that is missing when it is first written would end the worker."""
        path, held = self._settings.kv_offloading_path, os.fstat(self._descriptor).st_blocks * 512
        asked = f"--kv-offloading-size {self._settings.kv_offloading_size:g}"
        free, memory = shutil.disk_usage(path).free + held, available_host_bytes() + held
        if self._size > min(free, memory - beside):
            raise StartupError(
                f"Not enough memory for {asked}: the file system of --kv-offloading-path has room for "
                f"{free / GIB:,.1f} GiB, and of the {memory / GIB:,.1f} GiB of memory that is available "
                f"the worker itself needs {beside / GIB:,.1f}."
            )
        try:
            os.ftruncate(self._descriptor, self._size)
            os.posix_fallocate(self._descriptor, 0, self._size)
        except OSError as error:
            raise StartupError(f"Cannot reserve {asked} in {path}: {error.strerror}.") from None
        if not any(os.pread(self._descriptor, 8, 0)):
            os.pwrite(self._descriptor, secrets.token_bytes(8), 0)
