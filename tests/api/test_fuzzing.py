"""schemathesis writes requests from the server's own OpenAPI description, and none may get a 5xx."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_schemathesis_finds_no_server_error(agent, tmp_path):
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{agent.url}/openapi.json"),
        *("--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "40"),
        *("--generation-deterministic", "--suppress-health-check", "all", "--no-color"),
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
