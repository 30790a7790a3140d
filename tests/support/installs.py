"""Other versions of the dependencies than the tests run on, installed by uv and kept between runs."""

import subprocess
import sys
import tomllib
from pathlib import Path

from fourstroke.common.settings import cache_folder

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
OLDEST_PYTHON = PROJECT["project"]["requires-python"].removeprefix(">=")
TOOLS = cache_folder() / "test-tools"


def uv(*words, given=None):
    """Its cache is beside what it installs, so the two share their files."""
    command = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", TOOLS / "uv", *words]
    done = subprocess.run([*map(str, command)], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def resolve(requirements, resolution, *flags):
    """The version of each package that these requirements would install."""
    plain = "--no-annotate", "--no-header", "--only-binary", ":all:", "--python-version", OLDEST_PYTHON
    pins = uv(
        "pip", "compile", "-", "--resolution", resolution, *plain, *flags, given="\n".join(requirements)
    )
    return dict(pin.split("==") for pin in pins.split())
