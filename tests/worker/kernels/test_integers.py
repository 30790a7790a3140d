"""Integer products never overflow, and lie closer to the exact result than products of BF16 operands."""

import pytest
import torch

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.kernels.reference import ReferenceKernels
from fourstroke.worker.kernels.weights import Weight
from tests.support.twins import Pages, as_tensor, cos_sin_for, matrix, noise, poisoned, put

pytest.importorskip("numba")

from fourstroke.worker.kernels.cpu import CpuKernels, balance, matmul, panels, target

pytestmark = pytest.mark.skipif(not target.PREFERS_INTEGERS, reason="This processor multiplies floats.")

DEPTH = 1288  # two whole stretches and an awkward one
GLM = AttentionConfig(16, 32, 512, 64, 64, 64, softmax_scale=0.1, interleaved=True, has_bias=False)


@pytest.fixture
def kernels():
    return CpuKernels(Formats("bfloat16", False, 16), 1 << 20)


def multiply(kernels, x, weights):
    linear = kernels.linear(Weight(weights.bfloat16()))
    assert linear.stretches
    return as_tensor(linear(put(kernels, x))).double()


def with_outliers(values, gain):
    values[:, 5::300] *= gain
    return values


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("outliers", [1, 100, 10_000])
def test_a_product_has_under_a_quarter_of_the_error_of_one_in_bf16(kernels, scale, outliers):
    x = with_outliers(torch.randn(20, DEPTH, generator=torch.Generator().manual_seed(0)), outliers) * scale
    weights = with_outliers(noise(1, 70, DEPTH), 8).double()
    exact = x.double() @ weights.T
    in_bf16 = x.bfloat16().double() @ weights.T
    assert (multiply(kernels, x, weights) - exact).norm() < (in_bf16 - exact).norm() / 4


@pytest.mark.parametrize("large", [1, 2, 3, 4, 5, 16, 17, 511, 512, DEPTH])
def test_operands_that_point_the_same_way_do_not_overflow(kernels, monkeypatch, large):
    """Every BF16 size within a power of two, so that some columns come just under their limit."""
    monkeypatch.setattr(balance, "LEAST_SHIFT", 99)  # balancing would flatten these shapes
    monkeypatch.setattr(balance, "MOST_UNEVEN", 99)
    shape = torch.where(torch.arange(DEPTH) < large, 1, 2.0**-14) * noise(0, DEPTH).sign()
    weights, x = torch.arange(128, 256)[:, None] * shape, torch.stack([shape, -shape, 3 * shape])
    torch.testing.assert_close(
        multiply(kernels, x, weights), x.double() @ weights.double().T, rtol=1e-3, atol=0
    )


def test_zero_stays_zero_and_what_is_not_finite_stays_in_its_row(kernels):
    x, weights = noise(0, 5, DEPTH), noise(1, 40, DEPTH)
    clean = multiply(kernels, x, weights)
    x[0], x[1, 7], x[2, 600] = 0, torch.nan, torch.inf
    result = multiply(kernels, x, weights)
    assert not result[0].any() and not result[1:3].isfinite().any() and torch.equal(result[3:], clean[3:])


def test_a_panel_whose_weights_are_far_apart_keeps_floats(kernels):
    weights = noise(0, 96, DEPTH)
    weights[40, 9] = 2.0**20
    whole = kernels.linear(Weight(weights.bfloat16())).entries[0, :, panels.STRAYS] == panels.WHOLE
    assert list(whole) == [False, True, False]
    read_back = multiply(kernels, torch.eye(DEPTH), weights).T
    assert torch.equal(read_back[32:64], weights[32:64].double())
    assert ((read_back - weights).abs().amax(1) < 2.0**-12 * weights.abs().amax(1)).all()


def assert_each_output_beats_bf16(actual, x, weights):
    """By output, because a later matrix may read a small one with large weights."""
    exact = x.double() @ weights.double().T
    in_bf16 = x.bfloat16().double() @ weights.double().T
    assert ((actual - exact).norm(dim=0) < (in_bf16 - exact).norm(dim=0) / 2).all()


def gaussian(rows):
    return torch.randn(rows, DEPTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("channels", [[5, 900], slice(0, None, 8), slice(0, DEPTH // 2)], ids=str)
@pytest.mark.parametrize("gain", [3, 50, 1000, 1e9, 1e-3, 1e-9])
def test_channels_of_any_size_keep_integers_and_their_precision(kernels, channels, gain):
    x, weights = gaussian(200), noise(1, 96, DEPTH) * 2.0 ** torch.arange(-48, 48)[:, None].fmod(20)
    x[:, channels] *= gain
    weights[:, channels] /= gain
    weights = weights.bfloat16()
    assert not kernels.linear(Weight(weights)).stride  # no panel needs floats
    assert_each_output_beats_bf16(multiply(kernels, x, weights), x, weights)


@pytest.mark.parametrize("outputs", [16, 32, 96, 128, 160])
@pytest.mark.parametrize("weight", [2.0**-10, 0])
def test_outputs_that_ignore_a_huge_channel_keep_their_precision(kernels, outputs, weight):
    x, weights = gaussian(200), noise(1, 160, DEPTH)
    x[:, 5] *= 4096
    weights[:outputs, 5] *= weight
    weights[outputs:, 5] = weights[outputs:, 5].sign()
    assert_each_output_beats_bf16(multiply(kernels, x, weights), x, weights)


def test_each_expert_is_balanced_by_itself_and_in_any_batch(kernels):
    weights, x = noise(1, 5, 64, DEPTH).bfloat16(), gaussian(1000)
    for expert in range(4):
        weights[expert, :, expert] /= 1024
        x[expert::5, expert] *= 1024
    experts = matmul.Matrix(kernels.machine, lambda expert: weights[expert], 5)
    whole = as_tensor(experts(put(kernels, x)))
    for expert in range(5):
        assert_each_output_beats_bf16(whole[expert::5], x[expert::5], weights[expert])
    assert torch.equal(as_tensor(experts(put(kernels, x[:5]))), whole[:5])


def test_a_balanced_table_gives_its_embeddings_back_exactly(kernels):
    weights = noise(0, 96, DEPTH) * 2.0 ** (torch.arange(DEPTH) % 41 - 20)
    weights[:, 7], weights[3, 40] = 0, 2.0**-130
    table = kernels.vocabulary(Weight(weights.bfloat16()))
    assert len(table.matrix.gains)
    assert torch.equal(as_tensor(table.embed(put(kernels, torch.arange(96).int()))), weights)


def attend(kernels, latents, queries):
    pages, up = Pages([len(latents)], 16), matrix(0, GLM.heads * 128, GLM.latent_rank)
    attention = kernels.attention(GLM, torch.ones(GLM.latent_rank), 1e-5, up)
    cache, history = poisoned(kernels.latent_cache(GLM, 1, pages.blocks)), pages.rows(kernels)
    attention.store(put(kernels, latents), cos_sin_for(kernels, history, 64), cache, history)
    rows = pages.rows(kernels, [len(queries)])
    return as_tensor(
        attention.attend(put(kernels, queries), None, cos_sin_for(kernels, rows, 64), cache, rows)
    )


def attention_case(name):
    latents, queries = noise(1, 500, 576), noise(2, 3, GLM.heads, 128)
    if name == "flat":
        queries *= 0
    if name == "sharp":
        queries *= 8
    if name == "huge rotary keys":
        latents[:, 512:] *= 1024
        queries[:, :, 64:] /= 1024
    if name == "one channel":  # equal keys, each as large as an integer gets, under equal shares
        latents[:, 1:] = 0
        latents[:, 0] = 1
    if name == "keys of all sizes":
        latents[:, :512] *= 2.0 ** -(torch.arange(500)[:, None] % 40)
    return latents, queries.flatten(1)


@pytest.mark.parametrize(
    "case", ["plain", "flat", "sharp", "huge rotary keys", "one channel", "keys of all sizes"]
)
def test_attention_has_under_half_the_error_of_attention_in_bf16(kernels, case):
    exact, in_bf16 = (
        attend(ReferenceKernels(Formats(dtype, False, 16), 1 << 20), *attention_case(case))
        for dtype in ("float32", "bfloat16")
    )
    assert (attend(kernels, *attention_case(case)) - exact).norm() < (in_bf16 - exact).norm() / 2
