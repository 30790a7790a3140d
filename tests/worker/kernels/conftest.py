import pkgutil

import pytest

from fourstroke.worker.kernels.formats import Formats
from tests.support.twins import Twins

KERNEL_SETS = {"cpu": "fourstroke.worker.kernels.cpu:CpuKernels"}


@pytest.fixture(params=KERNEL_SETS)
def kernel_set(request):
    return pkgutil.resolve_name(KERNEL_SETS[request.param])


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def make_twins(kernel_set, dtype):
    def make(fp8_latents=False, block_size=16, score_budget=1 << 20):
        return Twins(kernel_set, Formats(dtype, fp8_latents, block_size), score_budget)

    return make
