"""What only the cpu kernels promise: other instruction sets, the same bits in any company, polite threads."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fourstroke.worker.kernels.formats import Formats
from fourstroke.worker.weights import Weight
from tests.support.checkpoints import write_checkpoint
from tests.support.relatives import write_relative
from tests.support.twins import matrix, noise, put

numba = pytest.importorskip("numba")

from fourstroke.worker.kernels.cpu import CpuKernels, pool, target  # noqa: E402

ROOT = Path(__file__).parents[3]
# (NUMBA_CPU_NAME, NUMBA_CPU_FEATURES)
TARGETS = {
    "AVX-512": ("skylake-avx512", "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "AVX2": ("haswell", "+avx2,+fma"),
    "portable vectors": ("generic", ""),
}


def cpu_kernels(dtype):
    return CpuKernels(Formats(dtype, False, 16), 1 << 20)


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


DESCRIBE = f"""
from {CpuKernels.__module__} import CpuKernels, Formats
print(CpuKernels(Formats("bfloat16", False, 16), 1).describe())
"""
COMPILE_ONLY = """
import sys, numba
from fourstroke.worker.kernels import cpu
from tests.worker.driver import Driver

def compile_instead(kernel):
    def call(*arguments):
        if not kernel.signatures:
            kernel._cache = numba.core.caching.NullCache()  # cached code cannot be inspected
            kernel.compile(tuple(map(numba.typeof, arguments)))
            print(kernel.inspect_asm(kernel.signatures[0]))
    return call

for module in (cpu.attention, cpu.basics, cpu.experts, cpu.indexer, cpu.matmul, cpu.sampling, cpu.grouped):
    for name, value in list(vars(module).items()):
        if hasattr(value, "targetoptions") and not value.targetoptions.get("no_cpython_wrapper"):
            setattr(module, name, compile_instead(value))
cpu.CpuKernels.sample = lambda *arguments, sample=cpu.CpuKernels.sample: sample(*arguments).zero_()
for folder in sys.argv[1:]:
    Driver(folder, attention_backend="cpu")
"""
KERNEL_TESTS = (
    *("-m", "pytest", "-qx", "-m", "not slow", "-k", "not triton and not reference] and not reference-"),
    *("tests/worker/kernels", "tests/worker/test_model.py"),
)


def test_a_row_has_the_same_bits_in_a_product_of_any_height(dtype):
    kernels = cpu_kernels(dtype)
    linear, x = kernels.linear(matrix(0, 300, 517)), put(kernels, noise(1, 400, 517) / 3)
    whole = linear(x)
    for rows in (*range(1, 27), 399):
        assert np.array_equal(linear(x[-rows:]), whole[-rows:])


def test_float32_widens_only_the_weights_that_need_it():
    exact, inexact = noise(0, 64, 64), noise(0, 64, 64) / 3
    sizes = {
        dtype: [cpu_kernels(dtype).linear(Weight(values)).packed.nbytes for values in (exact, inexact)]
        for dtype in ("float32", "bfloat16")
    }
    assert sizes == {"float32": [2 * 64 * 64, 4 * 64 * 64], "bfloat16": [2 * 64 * 64] * 2}
    read_back = cpu_kernels("float32").linear(Weight(inexact))(np.eye(64, dtype=np.float32))
    assert torch.equal(torch.from_numpy(read_back).T, inexact)


def test_a_warning_when_openmp_is_missing(caplog):
    assert "OpenMP is missing" in python("-c", DESCRIBE, NUMBA_THREADING_LAYER="workqueue")
    cpu_kernels("float32")
    assert ("OpenMP is missing" in caplog.text) == (numba.threading_layer() != "omp")


def test_the_pool_shrinks_while_threads_are_kept_off_their_cores_and_tries_again():
    sizes, now = [], 0.0
    threads = pool.Pool(4, sizes.append)

    def work(seconds, busy_share, call=0.001):
        nonlocal now
        for _ in range(round(seconds / call)):
            now += call
            threads.observe(now, call, call * busy_share)

    work(1, busy_share=0.95)
    work(0.5, busy_share=0, call=0.5)  # one long interruption
    work(1, busy_share=0.95)
    assert sizes == []
    work(1, busy_share=0.2)
    assert sizes == [2, 1]
    work(2 * pool.RETRY_SECONDS, busy_share=0.95)
    assert sizes == [2, 1, 2, 4]


def test_the_pool_gives_way_for_a_moment_but_keeps_its_last_thread(monkeypatch):
    sizes, seen, now = [], [], 1.0
    monkeypatch.setattr(pool.time, "perf_counter", lambda: now)
    threads = pool.Pool(4, sizes.append)
    threads.give_way()
    for _ in range(3):
        threads.run(lambda: seen.append(sizes[-1]))
        now += 0.6 * pool.GIVE_WAY_SECONDS
    assert seen == [3, 3, 4]
    pool.Pool(1, sizes.append).give_way()
    assert sizes == [3, 4]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("instructions", TARGETS)
def test_capped_to_an_older_processor(instructions):
    name, features = TARGETS[instructions]
    if missing := {feature[1:] for feature in features.split(",") if feature} - target.FEATURES:
        pytest.skip(f"This processor lacks {', '.join(sorted(missing))}.")
    capped = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert f"{instructions}, float32 products" in python("-c", DESCRIBE, **capped)
    python(*KERNEL_TESTS, **capped)


@pytest.mark.slow
@pytest.mark.skipif(target.HAS_BF16_DOT, reason="This processor has run the real thing.")
def test_with_emulated_bf16_dot_products(tmp_path):
    python(*KERNEL_TESTS, "-p", "tests.worker.kernels.emulated_avx512", FOURSTROKE_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for its host's family only.")
def test_every_kernel_compiles_for_avx512_bf16(tmp_path):
    report = python(
        *(
            "-c",
            COMPILE_ONLY,
            write_checkpoint(tmp_path / "glm"),
            write_relative(tmp_path / "llama", "Llama"),
        ),
        NUMBA_CPU_NAME="cooperlake",
        NUMBA_CPU_FEATURES=TARGETS["AVX-512"][1] + ",+avx512bf16",
    )
    assert "vdpbf16ps" in report and "%zmm" in report
