"""Every path through a layer of experts, against plain torch that rounds where the kernels do."""

from dataclasses import replace

import pytest
from torch.nn import functional

from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.kernels.reference.experts import ReferenceExperts
from tests.support.twins import as_tensor, matrix, mlp_weights, noise, put
from tests.worker.kernels.triton.glm import GLM
from tests.worker.kernels.triton.harness import needs_gpu, twins
from tests.worker.kernels.triton.test_fp8 import fp8_mlp, plain_linear

SMALL = ExpertsConfig(4, 2, width=256, shared_width=256, groups=1, chosen_groups=1, normalise=True, scale=2.5)


def run_both(kernels, config, hidden, rows, held=None, mlp=fp8_mlp):
    """Returns the layer, and asserts that its output is right."""
    gate, bias, x = matrix(0, config.count, hidden), noise(1, config.count, scale=0.1), noise(2, rows, hidden)
    routed = {number: mlp(10 * number, hidden, config.width) for number in held or range(config.count)}
    shared = mlp(5, hidden, config.shared_width)

    def plain(weights):
        def linear(x, weight):
            return plain_linear(kernels, x, weight) if mlp is fp8_mlp else x @ weight.dense().float().T

        return lambda x: linear(
            functional.silu(linear(x, weights.gate)) * linear(x, weights.up), weights.down
        )

    plains = {number: plain(weights) for number, weights in routed.items()}
    expected = ReferenceExperts(config, gate.dense(), bias, plains, plain(shared))(x)
    layer = kernels.experts(config, gate, bias, routed.__getitem__, shared, held)
    # If every inner value took its neighbouring E4M3 code, a row would move by about 2^-3.5 of its length.
    # BF16's rounding before the quantisation flips one code in 16 at most, which makes a quarter of that.
    errors = (as_tensor(layer(put(kernels, x))) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-5
    return layer


@pytest.mark.parametrize("integer_fp8", [False, True], ids=["native", "integer"])
@pytest.mark.parametrize("rows", [1, 16, 70], ids=["lone", "unsorted", "many"])
def test_the_shared_expert_is_stacked_and_the_down_projection_fused(integer_fp8, rows):
    layer = run_both(twins("bfloat16", integer_fp8=integer_fp8).tested, SMALL, 128, rows)
    assert layer.shared is None
    assert layer.few.fused_down


def test_few_rows_for_each_expert_are_sorted_into_small_tiles():
    layer = run_both(twins("bfloat16").tested, replace(SMALL, count=8, chosen=1, width=128), 128, 19)
    assert layer.few_rows > 19


def test_a_lone_row_slices_its_inputs():
    layer = run_both(twins("bfloat16").tested, replace(SMALL, count=2, chosen=1), 1536, 1)
    assert layer.lone.up.slices == 3


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_whole_experts_of_one_rank(rows):
    layer = run_both(twins("bfloat16").tested, replace(SMALL, width=512), 128, rows, held=range(1, 3))
    assert layer.shared is not None
    assert layer.few.fused_down.shape.slices == 2
    assert layer.many.fused_down is None


@pytest.mark.parametrize("rows", [3, 20])
def test_widths_that_the_fused_kernel_cannot_take(rows):
    layer = run_both(twins("bfloat16").tested, replace(SMALL, width=128, shared_width=128), 160, rows)
    assert layer.few.fused_down is None


@pytest.mark.parametrize("rows", [3, 70])
def test_unquantised_experts(rows):
    layer = run_both(
        twins("bfloat16").tested, replace(SMALL, width=128, shared_width=128), 64, rows, mlp=mlp_weights
    )
    assert layer.many.fused_down


@needs_gpu
@pytest.mark.parametrize("rows", [1, 6, 48, 600])
@pytest.mark.parametrize(("width", "held"), [(256, None), (2048, range(3, 5))], ids=["sliced", "whole"])
def test_at_the_size_of_glm(rows, width, held):
    config = replace(GLM.experts, count=12 if held else 64, width=width, shared_width=256)
    run_both(twins("bfloat16").tested, config, GLM.hidden_size, rows, held)
