"""What Triton needs of the machine is found with the GPU, before any weight is downloaded."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.hub import Repository
from fourstroke.worker.config import probe
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.runner.startup import start_runner
from tests.support.checkpoints import write_checkpoint

CARD = SimpleNamespace(
    name="H200",
    major=9,
    minor=0,
    shared_memory_per_block_optin=227 << 10,
    multi_processor_count=132,
    total_memory=140 << 30,
)


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """Python's folder of headers, which is empty, on a machine with a GPU and a compiler."""
    for name in ("TRITON_INTERPRET", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(probe, "has_driver", lambda: True)
    monkeypatch.setattr(probe, "has_triton", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: CARD)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    return tmp_path


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint("model", write_checkpoint(tmp_path / "model", num_hidden_layers=1), Repository("model"))


def test_missing_headers_are_named_before_the_download(checkpoint, headers, monkeypatch):
    monkeypatch.setattr(Checkpoint, "weight_files", lambda _: pytest.fail("The download has begun."))
    with pytest.raises(StartupError, match=rf"{headers} has no Python\.h: install python3\.\d+-dev"):
        start_runner(checkpoint, WorkerSettings(attention_backend="triton"))


def test_headers_may_be_pythons_own_or_on_the_compilers_path(headers, monkeypatch):
    (headers / "Python.h").touch()
    assert probe.find_gpu().capability == 90
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(headers / "elsewhere"))
    monkeypatch.setenv("CPATH", f"{headers / 'other'}:{headers}")
    assert probe.find_gpu().capability == 90
