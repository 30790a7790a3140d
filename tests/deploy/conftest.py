import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.deploy.tools import ROOT, conda_program, run


@pytest.fixture(scope="session")
def compose():
    """The services as `docker compose` resolves them, whatever this shell's variables and .env hold."""
    program = conda_program("docker-compose", "docker-compose>=2.24")

    def resolve(*overrides, **variables):
        files = [part for name in ("compose.yaml", *overrides) for part in ("-f", ROOT / name)]
        command = [program, *files, "--env-file", os.devnull, "config", "--format", "json"]
        text = run(*command, env={"HOME": str(Path.home()), **variables})
        services = json.loads(text.replace("$$", "$"))["services"]
        for service in services.values():
            environment = service.get("environment", {})
            service["environment"] = {name: value for name, value in environment.items() if value is not None}
        return services

    return resolve


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from what the images' build context holds."""
    source = tmp_path_factory.mktemp("source")
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            (shutil.copytree if (ROOT / line[1:]).is_dir() else shutil.copy)(
                ROOT / line[1:], source / line[1:]
            )
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    [built] = (source / "dist").iterdir()
    return built
