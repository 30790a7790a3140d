"""The Triton kernels as this machine can run them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fourstroke.worker.config.backend import Workload, choose_backend
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.kernels.triton.jit import INTERPRETED
from fourstroke.worker.kernels.triton.operators import open_kernels
from tests.support.twins import Twins

needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


def triton_kernels(formats, score_budget, integer_fp8=False, processors=None, **changes):
    """`integer_fp8` takes sm80's routes on any card, and `processors` decides how far work is split."""
    backend = choose_backend("triton", Workload(formats, heads=1))
    family = replace(backend.family, fp8=backend.family.fp8 and not integer_fp8, **changes)
    kernels = open_kernels(formats, score_budget, family, backend.gpu)
    if processors:
        kernels.gpu.family = replace(kernels.gpu.family, processors=processors)
    return kernels


def twins(dtype, fp8_latents=False, block_size=16, score_budget=1 << 20, weight_group=0, **card):
    formats = Formats(dtype, fp8_latents, block_size, weight_group)
    return Twins(partial(triton_kernels, **card), formats, score_budget)


def free_gpu_bytes():
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]
