"""The package away from the checkout. Its dependencies are borrowed from the tests' own environment."""

import sys
import sysconfig

import pytest

from tests.deploy.tools import ROOT, run
from tests.support import server as support
from tests.support.checkpoints import write_checkpoint
from tests.support.streams import CLIENT


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_answers_a_chat(source, wheel, tmp_path, monkeypatch):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout.")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "install", "--no-deps", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)
    assert run(programs / "python", "-c", "import fourstroke; print(fourstroke.__file__)").startswith(
        str(packages)
    )

    monkeypatch.setattr(support, "FOURSTROKE", [str(programs / "fourstroke")])
    backend = [
        "--attention-backend",
        "auto" if source == "wheel" else "reference",
    ]  # compiling once is enough
    with support.running_server(
        write_checkpoint(tmp_path / "model", num_hidden_layers=2), *backend
    ) as server:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "ignore_eos": True}
        assert (
            CLIENT.post(f"{server.url}/v1/chat/completions", json=body).json()["usage"]["completion_tokens"]
            == 5
        )
