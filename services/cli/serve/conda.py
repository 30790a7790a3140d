"""Installs a program from conda-forge into the user's cache, with no root and no conda."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from fourstroke.common.errors import StartupError
from fourstroke.common.hub import is_offline

log = logging.getLogger(__name__)

# Runs in a process of its own, so that the solver's memory is given back.
_INSTALL = """
import asyncio, sys, rattler
async def install(package, prefix):
    found = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, prefix, show_progress=False)
asyncio.run(install(*sys.argv[1:]))
"""


def install_once(package: str, prefix: Path) -> Path:
    """Programs hold their prefix, so it cannot be renamed into place: a mark says that it is whole."""
    mark = prefix / ".installed"
    if mark.exists():
        return prefix
    if is_offline():
        raise StartupError(f"HF_HUB_OFFLINE forbids downloading {package}.")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if not mark.exists():
                _install(package, prefix)
                mark.touch()
    except OSError as error:
        raise StartupError(f"Cannot install {package} in {prefix}: {error}.") from None
    return prefix


def _install(package: str, prefix: Path) -> None:
    log.info("Installing conda-forge's %s, once, in %s", package, prefix)
    shutil.rmtree(prefix, ignore_errors=True)  # left by an install that was killed
    done = subprocess.run([sys.executable, "-c", _INSTALL, package, prefix], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"conda-forge did not supply {package}: {cause}.")
