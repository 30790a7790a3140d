"""Triton's cache of compiled kernels, which only saves time and so may never stop a start."""

import logging
import shutil
import tempfile
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

from triton.runtime.cache import FileCacheManager

log = logging.getLogger(__name__)


class ForgivingCacheManager(FileCacheManager):  # type: ignore[misc]
    """A machine that lost power leaves empty files, and a full disk takes none."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError as error:
            self._go_uncached(error)

    def has_file(self, filename: str) -> bool:
        return bool(super().has_file(filename) and _size(self._make_path(filename)))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] | None = super().get_group(filename)
        return group if group and all(map(_size, group.values())) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        try:
            return str(super().put(data, filename, binary))
        except OSError as error:
            self._go_uncached(error)
            return str(super().put(data, filename, binary))

    def _go_uncached(self, error: OSError) -> None:
        self.cache_dir = _scratch(error.strerror) / self.key
        self.cache_dir.mkdir(exist_ok=True)


def _size(path: str) -> int:
    return Path(path).stat().st_size


@cache
def _scratch(cause: str | None) -> Path:
    """Triton reads back what it has compiled, so that needs a folder. This one is in memory."""
    log.warning("Cannot cache the kernels, so each start compiles them: %s. See TRITON_CACHE_DIR.", cause)
    folder = tempfile.mkdtemp(prefix="fourstroke-kernels-", dir="/dev/shm")
    Finalize(None, shutil.rmtree, (folder,), exitpriority=0)  # a pool's processes skip `atexit`
    return Path(folder)
