"""A damaged or unwritable cache of kernels costs a compilation, and nothing else."""

import errno
import os
import subprocess
import sys

import numba
import pytest

from fourstroke.worker.config import probe
from fourstroke.worker.kernels.cpu import kernel_cache, target
from tests.worker.kernels.triton.glm import write_config


def doubled(x):
    return 2 * x


def start():
    """Whether a fresh kernel came from the cache."""
    kernel = target.kernel(doubled)
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernel_cache._warn_once.cache_clear()


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_a_damaged_file_is_replaced(tmp_path, caplog, suffix, kept_bytes):
    assert [start(), start()] == [False, True]
    [path] = tmp_path.rglob(f"*.{suffix}")
    os.truncate(path, kept_bytes)
    assert [start(), start()] == [False, True]
    assert "damaged" in caplog.text


def test_a_full_disk_leaves_the_kernels_uncached(monkeypatch, caplog):
    def replace(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", replace)
    assert [start(), start()] == [False, False]
    assert caplog.text.count("each start compiles them: No space left on device") == 1


@pytest.mark.slow
@pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")
def test_triton_compiles_past_empty_files_and_without_a_folder(tmp_path):
    model, folder = write_config(tmp_path, num_hidden_layers=1), tmp_path / "triton"

    def compile_into(cache):
        flags = ["--arch", "sm90", "--only", "sample_tokens", "--max-num-batched-tokens", "1"]
        command = [sys.executable, "-m", "fourstroke", "kernels", model, *flags]
        done = subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(cache)}, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    report = compile_into(folder)
    for path in folder.glob("*/sample_tokens.*"):
        os.truncate(path, 0)
    assert compile_into(folder) == compile_into(tmp_path / "config.json" / "no folder") == report
    assert min(path.stat().st_size for path in folder.glob("*/sample_tokens.*")) > 0
