"""Compiling for a stand-in card with the real compiler, in a process beside the worker."""

import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.tools.cards import CARDS
from fourstroke.worker.tools.precompile import precompile
from tests.support.checkpoints import write_checkpoint
from tests.support.server import eventually

FLAGS = {"max_num_batched_tokens": 1, "max_num_seqs": 1, "max_model_len": 16}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    checkpoint = Checkpoint("m", write_checkpoint(tmp_path / "model", num_hidden_layers=1))
    settings = WorkerSettings(**FLAGS)
    return checkpoint, settings, make_engine_config(checkpoint, settings, CARDS["h200"].as_gpu("h200", 1))


def started_by(work):
    before = set(psutil.Process().children())
    return work(), list(set(psutil.Process().children()) - before)


@pytest.mark.slow
def test_another_process_finds_every_kernel_compiled_and_a_warm_start_skips_it(job, tmp_path):
    names = list(precompile(*job))
    compiled = set(tmp_path.glob("triton/*/*.cubin"))
    assert {"matmul", "sample_tokens"} <= set(names) == {path.stem for path in compiled}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    command = [sys.executable, "-m", "fourstroke", "kernels", job[0].folder, "--arch=sm90", *flags]
    subprocess.run(command, check=True, capture_output=True)
    assert set(tmp_path.glob("triton/*/*.cubin")) == compiled

    assert started_by(lambda: precompile(*job)) == ((), [])
    checkpoint, settings, engine_config = job
    other = replace(engine_config, formats=replace(engine_config.formats, block_size=32))
    _, [compiler] = started_by(lambda: precompile(checkpoint, settings, other))
    compiler.kill()


def test_it_starts_at_once_without_a_gpu_and_its_death_is_only_a_warning(job, caplog):
    compiling, [compiler] = started_by(lambda: precompile(*job))
    eventually(lambda: compiler.environ().get("CUDA_VISIBLE_DEVICES") == "", 60, "its environment")
    compiler.kill()
    assert list(compiling) == []
    assert "ended with status -9, so the kernels compile one by one" in caplog.text


def test_it_ends_with_the_worker(job, monkeypatch, tmp_path):
    popen, started = subprocess.Popen, []
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[0])
    precompile(*job)
    with started[0] as compiler:
        compiler.stdin.close()  # as the worker's death does
        assert compiler.wait(120) == 1 and not compiler.stdout.read()
    assert not list(tmp_path.glob("triton/precompiled-*"))
