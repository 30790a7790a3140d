"""schemathesis writes requests from the server's own OpenAPI description, and none may get a 5xx."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.api import models
from tests.api.conftest import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def brief(tmp_path_factory):
    """Many requests bar the end token, and their choices would all run to the end of the context."""
    folder = models.write_agent(tmp_path_factory.mktemp("agent"))
    with serving(folder, "--override-generation-config", '{"max_new_tokens": 32}') as client:
        yield client


def test_schemathesis_finds_no_server_error(brief, tmp_path):
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{brief.url}/openapi.json"),
        *("--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "40"),
        *("--generation-deterministic", "--suppress-health-check", "all", "--no-color"),
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
