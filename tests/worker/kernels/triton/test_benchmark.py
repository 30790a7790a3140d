"""The GPU benchmark's own code, at a size that the interpreter can run."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import gpu
from benchmarks.gpu_cases import PLAIN, Sizes, all_cases
from fourstroke.worker.config.backend import Workload, choose_backend
from fourstroke.worker.kernels.triton.jit import INTERPRETED
from tests.worker.kernels.triton.glm import GLM

BEYOND_THE_FOUR = (
    "grpc",
    "google",
    "numba",
    "safetensors",
    "llguidance",
    "orjson",
    "psutil",
    "tokenizers",
    "tqdm",
)


@pytest.mark.slow
def test_every_case_runs_on_both_sets():
    small = replace(
        GLM,
        vocab_size=300,
        hidden_size=128,
        attention=replace(GLM.attention, heads=2, latent_rank=32, nope_dim=16, rope_dim=16, value_dim=16),
        indexer=replace(GLM.indexer, heads=4, dim=32, rope_dim=16, top_k=2),
        experts=replace(GLM.experts, count=2, chosen=1, width=256),
    )
    cases = list(all_cases(small, Sizes(batch=2, prefill=2, history=8, ranks=2)))

    def one_second(run):
        run()
        return 1.0

    with torch.device("cpu" if INTERPRETED else "cuda"):
        peaks = gpu.measure_peaks(one_second, 16)
        _, *lines = gpu.time_cases(cases, choose_backend("triton", Workload(PLAIN, 2)), one_second, peaks)
    assert peaks == (2 * 16**3, 2 * 16**3)
    assert len(lines) == len(cases)
    assert "25% bandwidth" in lines[0]  # two rows of 128 are read twice and written twice


def test_it_needs_no_other_packages(tmp_path):
    for name in BEYOND_THE_FOUR:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name} is hidden', name='{name}')")
    files = sorted({group[0] for group in gpu.TEST_GROUPS})
    script = f"import sys, pytest, benchmarks.gpu; sys.exit(pytest.main(['--collect-only', '-q', *{files}]))"
    hidden = os.environ | {"PYTHONPATH": f"{tmp_path}:tests/.typing", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=gpu.ROOT, env=hidden, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
