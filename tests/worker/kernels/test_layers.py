"""Embeddings, linear layers, norms, rotation and experts against the reference."""

import numpy as np
import pytest
import torch

from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.kernels.weights import Weight
from tests.support.twins import as_tensor, matrix, mlp_weights, noise, put


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 64, 32), (7, 33, 5), (13, 130, 97), (70, 257, 48)])
@pytest.mark.parametrize("biased", [False, True])
def test_linear(make_twins, rows, depth, width, biased):
    weight, bias, x = matrix(0, width, depth), noise(1, width) if biased else None, noise(2, rows, depth)
    make_twins().assert_agree(lambda kernels: kernels.linear(weight, bias)(put(kernels, x)))


@pytest.mark.parametrize("dtype", ["float32"])
def test_float32_keeps_weights_that_bf16_cannot_hold(make_twins):
    weight, x = Weight(torch.randn(40, 51, generator=torch.Generator().manual_seed(0))), noise(1, 5, 51)
    tokens = torch.tensor([39, 0], dtype=torch.int32)
    make_twins().assert_agree(lambda kernels: kernels.linear(weight)(put(kernels, x)))
    make_twins().assert_agree(lambda kernels: kernels.vocabulary(weight).embed(put(kernels, tokens)))


def test_vocabulary(make_twins):
    weight, hidden = matrix(0, 77, 35), noise(1, 3, 35)
    tokens = torch.tensor([0, 76, 31, 32] * 5, dtype=torch.int32)
    twins = make_twins()
    assert torch.equal(*twins.both(lambda kernels: kernels.vocabulary(weight).embed(put(kernels, tokens))))
    twins.assert_agree(lambda kernels: kernels.vocabulary(weight).logits(put(kernels, hidden)))


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (20, 45)])
def test_norm(make_twins, rows, width):
    weight, x, residual = noise(0, width), noise(1, rows, width + 3, scale=0.01), noise(2, rows, width)

    def add(kernels):
        total = put(kernels, residual)
        normed = kernels.norm(weight, 1e-5).add(put(kernels, x[:, :width] * 64), total)
        return torch.stack([as_tensor(normed), as_tensor(total)])

    make_twins().assert_agree(lambda kernels: kernels.norm(weight, 1e-5)(put(kernels, x)[:, 3:]))
    make_twins().assert_agree(add)


def test_rotary_angles_hold_at_the_end_of_a_long_context(make_twins):
    frequencies = 1 / 8e6 ** (torch.arange(32) / 32)
    positions = np.array([0, 1, 2047, 65537, 1048575], np.int32)
    actual, expected = make_twins().both(
        lambda kernels: kernels.rotary(frequencies, 1.25)(kernels.array(positions))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("rows", "hidden", "width"), [(1, 64, 32), (19, 50, 21)])
def test_mlp(make_twins, rows, hidden, width):
    weights, x = mlp_weights(0, hidden, width), noise(5, rows, hidden, scale=3)
    make_twins().assert_agree(lambda kernels: kernels.mlp(weights)(put(kernels, x)))


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(
    "config",
    [
        ExpertsConfig(8, 2, width=32, shared_width=32, groups=1, chosen_groups=1, normalise=True, scale=2.5),
        ExpertsConfig(15, 4, width=19, shared_width=0, groups=5, chosen_groups=2, normalise=False, scale=1.0),
        ExpertsConfig(12, 3, 19, 0, 4, 2, normalise=False, scale=16.0, softmax=True, group_judges=1),
    ],
    ids=["one group", "grouped", "softmax"],
)
def test_experts(make_twins, rows, config):
    hidden = 44
    gate, bias, x = matrix(0, config.count, hidden), noise(1, config.count, scale=0.3), noise(2, rows, hidden)
    shared = mlp_weights(3, hidden, config.shared_width) if config.shared_width else None

    def run(kernels):
        experts = kernels.experts(
            config, gate, bias, lambda e: mlp_weights(10 + 3 * e, hidden, config.width), shared
        )
        return experts(put(kernels, x))

    make_twins().assert_agree(run)
