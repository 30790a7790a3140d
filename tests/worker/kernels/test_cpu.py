"""What only the cpu kernels promise: other instruction sets, the same bits in any company, polite threads."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.kernels.weights import Weight
from tests.support.checkpoints import write_checkpoint
from tests.support.relatives import write_relative
from tests.support.twins import matrix, noise, put

numba = pytest.importorskip("numba")

from fourstroke.worker.kernels.cpu import CpuKernels, panels, pool, target  # noqa: E402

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
    call._numba_type_ = numba.typeof(kernel)  # other kernels may call it
    return call

def lay_nothing(*arguments, compile=compile_instead(cpu.panels._lay)):
    return compile(*arguments) or 0

cpu.panels._lay = lay_nothing
for part in "attention balance basics experts grouped_block indexer matmul sampling".split():
    module = getattr(cpu, part)
    for name, value in list(vars(module).items()):
        if hasattr(value, "targetoptions") and not value.targetoptions.get("no_cpython_wrapper"):
            setattr(module, name, compile_instead(value))
cpu.CpuKernels.sample = lambda *arguments, sample=cpu.CpuKernels.sample: sample(*arguments).zero_()
for folder in sys.argv[1:]:
    Driver(folder, attention_backend="cpu")
"""
KERNEL_TESTS = (
    *("-m", "pytest", "-qx", "-m", "not slow", "-k", "not triton and not reference] and not reference-"),
    *("tests/worker/kernels", "tests/worker/model/test_model.py", "tests/worker/model/test_outliers.py"),
)


def test_a_row_has_the_same_bits_in_a_product_of_any_height(dtype):
    kernels = cpu_kernels(dtype)
    linear, x = kernels.linear(matrix(0, 300, 517)), put(kernels, noise(1, 400, 517) / 3)
    whole = linear(x)
    for rows in (*range(1, 27), 399):
        assert np.array_equal(linear(x[-rows:]), whole[-rows:])


def test_float32_widens_only_the_weights_that_need_it():
    exact, inexact = noise(0, 64, 62), noise(0, 64, 62) / 3
    sizes = {
        dtype: [cpu_kernels(dtype).linear(Weight(each)).machine.weight_bytes for each in (exact, inexact)]
        for dtype in ("float32", "bfloat16")
    }
    assert sizes == {"float32": [2 * 64 * 62, 4 * 64 * 62], "bfloat16": [2 * 64 * 62] * 2}
    read_back = cpu_kernels("float32").linear(Weight(inexact))(np.eye(62, dtype=np.float32))
    assert torch.equal(torch.from_numpy(read_back).T, inexact)


def awkward_weights():
    """Six panels: plain noise, strays, scales far apart, two that cannot be squeezed, and zeros."""
    weights = noise(0, 180, 1024)
    weights[32:64:5, ::500] *= 2.0**-15
    weights[33, :4] = torch.tensor([0.0, -0.0, 2.0**-130, -(2.0**-20)])
    weights[64:96] *= 2.0 ** torch.arange(-96, 96, 6)[:, None]
    weights[96:128, ::2] = 0
    weights[128, 7] = 2.0**30
    weights[160:] = 0
    return weights.bfloat16()


def test_squeezed_weights_take_12_bits_and_lose_none(dtype):
    kernels, weights = cpu_kernels(dtype), awkward_weights()
    weights[70, 3], weights[71, 4] = torch.inf, torch.nan
    table = kernels.vocabulary(Weight(weights))
    assert np.array_equal(
        table.embed(np.arange(180, dtype=np.int32)).view("i4"), weights.float().view(torch.int32)
    )
    assert 12 < 8 * cpu_kernels(dtype).linear(matrix(0, 256, 1024)).machine.weight_bytes / (256 * 1024) < 12.1


def test_products_with_squeezed_weights_count_their_strays(dtype):
    kernels, weights = cpu_kernels(dtype), awkward_weights()
    kernels.machine.integer = False  # as integers they are zero: see test_integers.py
    linear, x = kernels.linear(Weight(weights)), torch.cat([torch.eye(1024), noise(1, 30, 1024)])
    strays = linear.entries[0, :, panels.STRAYS]
    assert strays[1] > 16 and list(strays == panels.WHOLE) == [False, False, False, True, True, False]
    whole = linear(put(kernels, x))
    error = (torch.from_numpy(whole) - x.double() @ weights.double().T).abs() / weights.abs().amax(1).clamp(
        1e-37
    )
    assert error[:1024].max() < 2.0**-36 and error.max() < 1e-4  # a stray is under 2^-15 of the largest
    for rows in range(1, 14):
        assert np.array_equal(linear(put(kernels, x[-rows:])), whole[-rows:])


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


def test_the_pool_times_few_calls_unless_it_has_reason_to_be_wary(monkeypatch):
    sizes, now, busy, readings = [], 1.0, 0.0, []
    monkeypatch.setattr(pool.time, "perf_counter", lambda: now)
    monkeypatch.setattr(pool.time, "thread_time", lambda: readings.append(now) or busy)
    threads = pool.Pool(2, sizes.append)

    def work(busy_share):
        nonlocal now, busy
        now, busy = now + 0.001, busy + 0.001 * busy_share

    def calls_per_timing(busy_share, calls=1500):
        readings.clear()
        for _ in range(calls):
            threads.run(work, busy_share)
        return pytest.approx(2 * calls / len(readings), rel=0.1)

    assert calls_per_timing(1) == pool.CALMLY_TIMED_EVERY
    assert calls_per_timing(0.6) == pool.TIMED_EVERY and sizes == []
    calls_per_timing(0.2, calls=200)
    assert sizes == [1]
    assert calls_per_timing(1, calls=3000) == pool.TIMED_EVERY and sizes == [1, 2]
    calls_per_timing(1)
    assert calls_per_timing(1) == pool.CALMLY_TIMED_EVERY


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
    products = "16-bit integer" if instructions == "AVX2" else "float32"
    assert f"{instructions}, {products} products" in python("-c", DESCRIBE, **capped)
    python(*KERNEL_TESTS, **capped)


@pytest.mark.slow
@pytest.mark.parametrize("products", ["bf16", "integer"])
def test_with_emulated_avx512(tmp_path, products):
    if target.HAS_AVX512 and {"bf16": target.HAS_BF16_DOT, "integer": target.PREFERS_INTEGERS}[products]:
        pytest.skip("This processor has run the real thing.")
    if products == "integer" and "avx2" not in target.FEATURES:
        pytest.skip("This processor lacks avx2.")
    environment = {"FOURSTROKE_CACHE_DIR": str(tmp_path), "EMULATED_PRODUCTS": products}
    python(*KERNEL_TESTS, "-p", "tests.worker.kernels.emulated_avx512", **environment)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for its host's family only.")
@pytest.mark.parametrize(
    ("processor", "feature", "instruction"),
    [("cooperlake", "avx512bf16", "vdpbf16ps"), ("cascadelake", "avx512vnni", "vpdpwssd")],
)
def test_every_kernel_compiles_for_avx512(tmp_path, processor, feature, instruction):
    report = python(
        *(
            "-c",
            COMPILE_ONLY,
            write_checkpoint(tmp_path / "glm"),
            write_relative(tmp_path / "llama", "Llama"),
        ),
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES=TARGETS["AVX-512"][1] + f",+{feature}",
    )
    assert instruction in report and "%zmm" in report
