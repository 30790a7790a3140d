"""How the kernels are compiled, and for which processor. NUMBA_CPU_FEATURES caps what they use."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

from fourstroke.common.settings import cache_folder
from fourstroke.worker.kernels.cpu.kernel_cache import keep_on_disk

Compiled = Callable[..., Any]

_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))
HAS_AVX512 = {"avx512f", "avx512bw"} <= FEATURES
HAS_BF16_DOT = HAS_AVX512 and "avx512bf16" in FEATURES
# AVX-512 multiplies integers faster than floats only with VNNI.
PREFERS_INTEGERS = not HAS_BF16_DOT and ("avx512vnni" if HAS_AVX512 else "avx2") in FEATURES
HAS_FMA = "fma" in FEATURES or not _triple.startswith("x86")
INSTRUCTIONS = "AVX-512" if HAS_AVX512 else "AVX2" if "avx2" in FEATURES else "portable vectors"


def _source_digest() -> str:
    """Numba notices a change in a kernel's own file only, not in what it calls or in constants."""
    kernels = Path(__file__).parents[1]
    formats = kernels.parent / "config/formats.py"
    sources = [*sorted(kernels.glob("cpu/*.py")), formats, kernels / "reference/sampling.py"]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]


numba.config.CACHE_DIR = str(cache_folder() / "cpu-kernels" / _source_digest())


# Without fastmath LLVM may vectorise but never reorder, so a result's bits follow from the source.
# Counting no references makes calls cheaper, and rules out allocating: `simd.stack` gives room instead.
def _compile(function: Compiled, **options: Any) -> Compiled:
    decorate = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options)
    compiled: Compiled = decorate(function)
    return compiled


def routine(function: Compiled) -> Compiled:
    """Compiles a function that only kernels call."""
    return _compile(function, no_cpython_wrapper=True)


def kernel(function: Compiled) -> Compiled:
    compiled = _compile(function)
    keep_on_disk(compiled)
    return compiled
