"""The kernels under the Tritons that torch's CUDA builds require, which are those that reach a GPU."""

import sys

import pytest
from packaging.requirements import Requirement

from tests.deploy.tools import run
from tests.support.installs import PROJECT, TOOLS, resolve, uv
from tests.worker.kernels.triton.glm import FP8, INT4, NVFP4, compressed, write_config
from tests.worker.tools.test_compile import PRODUCTS, assert_fit, report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only."),
]

INT8 = compressed({"re:.*[.]experts": INT4 | {"num_bits": 8, "symmetric": False}})
FP8_CACHE = "--kv-cache-dtype", "fp8"
TWO_ROWS = "-tp", "8", "--max-num-batched-tokens", "2", "--max-num-seqs", "2"


@pytest.fixture(scope="module", params=["highest", "lowest-direct"], ids=["newest torch", "oldest torch"])
def triton(request):
    """The pin is read from the metadata of torch's Linux wheel, which is not downloaded."""
    [torch] = [each for each in PROJECT["project"]["dependencies"] if Requirement(each).name == "torch"]
    version = resolve([torch], request.param, "--python-platform", "x86_64-manylinux_2_28")["triton"]
    uv("pip", "install", "--no-deps", "--target", folder := TOOLS / f"triton-{version}", f"triton=={version}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        assert run(sys.executable, "-c", "import triton; print(triton.__version__)").strip() == version
        yield


def test_every_kernel_fits_hopper(triton, tmp_path):
    lines = report(write_config(tmp_path, **FP8), "sm90", *FP8_CACHE)
    assert_fit(lines, "sm90")
    assert set(PRODUCTS) <= {line.name for line in lines}


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_attention_fits_the_other_kinds_of_tensor_core(triton, tmp_path, arch):
    only = "--only", "score_history,absorbed_attention,expanded_attention"
    assert_fit(report(write_config(tmp_path, num_hidden_layers=1), arch, *FP8_CACHE, *only), arch)


@pytest.mark.parametrize(("arch", "config"), [("sm120", INT8), ("sm100", NVFP4)], ids=["int8", "nvfp4"])
def test_packed_experts_decode_without_spilling(triton, tmp_path, arch, config):
    folder = write_config(tmp_path, num_hidden_layers=4, **config)
    lines = report(folder, arch, *TWO_ROWS, "--only", "matmul,project_down")
    packed = [line for line in lines if {"int8", "fp4"} & {*line.variant.split()}]
    assert [line.spill_bytes for line in packed] == [0] * 4
