import pkgutil

import pytest

from fourstroke.worker.config.formats import Formats
from tests.support.gpu import choose_gpu_or_interpreter
from tests.support.twins import Twins

choose_gpu_or_interpreter()

KERNEL_SETS = {
    "cpu": "fourstroke.worker.kernels.cpu:CpuKernels",
    "triton": "tests.worker.kernels.triton.harness:triton_kernels",
}


@pytest.fixture(params=KERNEL_SETS)
def kernel_set(request):
    pytest.importorskip({"cpu": "numba", "triton": "triton"}[request.param])
    return pkgutil.resolve_name(KERNEL_SETS[request.param])


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def make_twins(kernel_set, dtype):
    def make(fp8_latents=False, block_size=16, score_budget=1 << 20):
        return Twins(kernel_set, Formats(dtype, fp8_latents, block_size), score_budget)

    return make
