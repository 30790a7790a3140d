"""Packages from the npm registry, installed once into the cache."""

import hashlib
import shutil
import subprocess

import pytest
from filelock import FileLock

from fourstroke.common.settings import cache_folder


def npm_folder(*packages):
    """A folder whose node_modules has these packages. Skips the test if npm cannot supply them."""
    folder = cache_folder() / "test-tools/npm" / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    mark = folder / ".installed"
    with FileLock(folder / ".lock"):
        if not mark.exists():
            if not shutil.which("npm"):
                pytest.skip(f"npm is not on PATH, so {packages[0]} cannot be installed.")
            command = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, *packages]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                pytest.skip(f"npm did not supply {packages[0]}: {done.stderr[-300:]}")
            mark.touch()
    return folder
