"""Programs that the deployment files are checked with."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from fourstroke.cli.serve.conda import install_once
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import cache_folder

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
# Our own programs in the images, by their names there.
PROGRAMS = {name: ROOT / path for path, name in re.findall(r"(deploy/\S+) /usr/local/bin/(\S+)", DOCKERFILE)}


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conda_program(name, package):
    try:
        return (
            shutil.which(name) or install_once(package, cache_folder() / "test-tools" / name) / "bin" / name
        )
    except StartupError as error:
        pytest.skip(str(error))


def manifests(overlay):
    """`overlay` is the name of one of ours, or a folder."""
    kubectl = conda_program("kubectl", "kubernetes-client")
    return list(yaml.safe_load_all(run(kubectl, "kustomize", ROOT / "deploy/kubernetes" / overlay)))


def debian_program(name, *choices):
    """For what conda-forge lacks. The first choice of packages that apt has is unpacked into the cache."""
    folder = cache_folder() / "test-tools" / name
    program = Path(shutil.which(name) or folder / "usr/bin" / name)
    if not program.exists() and shutil.which("apt-get"):
        folder.mkdir(parents=True, exist_ok=True)
        fetch = " || ".join(f"apt-get download {packages}" for packages in choices)
        unpack = 'for package in *.deb; do dpkg -x "$package" . && rm "$package"; done'
        subprocess.run(["sh", "-c", f"{fetch}; {unpack}"], cwd=folder, capture_output=True)
    return program if program.exists() else pytest.skip(f"{name} is not on PATH, and apt did not supply it.")
