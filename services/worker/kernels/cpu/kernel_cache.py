"""Numba's cache of compiled kernels, which only saves time and so may never stop a start."""

import contextlib
import logging
from functools import cache
from typing import Any

from numba.core.caching import FunctionCache

log = logging.getLogger(__name__)


class ForgivingCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged pickle can raise anything
            _warn_once("A cached kernel is damaged, so it is compiled again.")
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception as error:  # it reads the index first, which may still be damaged
            _warn_uncached(error)


def keep_on_disk(dispatcher: Any) -> None:
    try:
        dispatcher._cache = ForgivingCache(dispatcher.py_func)  # what `cache=True` would set
    except RuntimeError:
        _warn_uncached("no folder is writable")


def _warn_uncached(cause: object) -> None:
    cause = getattr(cause, "strerror", cause)
    _warn_once(f"Cannot cache the kernels, so each start compiles them: {cause}. See FOURSTROKE_CACHE_DIR.")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
