"""The limit on open files, whose usual 1,024 a busy gateway's connections would pass."""

import contextlib
import resource

_MOST = 1 << 20
_MOST_ON_MACOS = 10240  # it refuses more, whatever its hard limit says


def raise_open_files_limit() -> int:
    """Raises the soft limit as far as it goes, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_MOST, _MOST_ON_MACOS):
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(soft, wanted)
    return soft
