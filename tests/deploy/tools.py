"""Programs that the deployment files are checked with."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from fourstroke.cli.serve.conda import install_once
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import cache_folder

ROOT = Path(__file__).parents[2]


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
    kubectl = conda_program("kubectl", "kubernetes-client")
    return list(yaml.safe_load_all(run(kubectl, "kustomize", ROOT / "deploy/kubernetes" / overlay)))


def promtool():
    """conda-forge's Prometheus lacks it, so Debian's package is unpacked into the cache."""
    folder = cache_folder() / "test-tools" / "promtool"
    program = Path(shutil.which("promtool") or folder / "usr/bin/promtool")
    if not program.exists() and shutil.which("apt-get"):
        folder.mkdir(parents=True, exist_ok=True)
        fetch = "apt-get download prometheus promtool || apt-get download prometheus"
        unpack = 'for package in *.deb; do dpkg -x "$package" . && rm "$package"; done'
        subprocess.run(["sh", "-c", f"{fetch}; {unpack}"], cwd=folder, capture_output=True)
    return program if program.exists() else pytest.skip("promtool is not on PATH, and apt did not supply it.")
