"""Finds or installs a Redis server, and runs it privately."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from fourstroke.common.checkpoint import is_offline
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import cache_folder

log = logging.getLogger(__name__)

_CURE = "Put redis-server or valkey-server on PATH, or pass --redis-url."
# Runs in a process of its own, so that the solver's memory is given back.
_INSTALL = """
import asyncio, sys, rattler
async def install():
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["redis-server>=7"], virtual_packages=machine)
    await rattler.install(packages, sys.argv[1], show_progress=False)
asyncio.run(install())
"""


def find_or_install() -> Path:
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return Path(found)
    prefix = cache_folder() / "redis"
    if not (prefix / ".installed").exists():
        _install(prefix)
    return prefix / "bin" / "redis-server"


def command(program: Path, folder: Path) -> list[str]:
    """No port and no file: the records are people's prompts."""
    options = {
        "port": 0,
        "unixsocket": folder / "redis",
        "unixsocketperm": 700,
        "save": "",
        "appendonly": "no",
        "dir": folder,
        "logfile": "/dev/null",
    }
    return [str(program), *(part for name, value in options.items() for part in (f"--{name}", str(value)))]


def url(folder: Path) -> str:
    return f"unix://{quote(str(folder / 'redis'))}"


def _install(prefix: Path) -> None:
    from filelock import FileLock

    if is_offline():
        raise StartupError(
            f"No Redis server is installed, and HF_HUB_OFFLINE forbids downloading one. {_CURE}"
        )
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if (prefix / ".installed").exists():
                return
            log.info("Installing conda-forge's redis-server, once, in %s", prefix)
            shutil.rmtree(prefix, ignore_errors=True)  # left by an install that was killed
            done = subprocess.run([sys.executable, "-c", _INSTALL, prefix], capture_output=True, text=True)
            if done.returncode:
                cause = done.stderr.strip().rpartition("\n")[2]
                raise StartupError(f"Cannot install Redis from conda-forge: {cause} {_CURE}")
            (prefix / ".installed").touch()
    except OSError as error:
        raise StartupError(f"Cannot install Redis in {prefix}: {error}. {_CURE}") from None
