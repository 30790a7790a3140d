"""Fused kernels, and cuBLAS, against the same steps taken one by one."""

from dataclasses import replace

import pytest
import torch

from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import SeparateCacheWriter
from fourstroke.worker.kernels.triton.activations import Quantised
from fourstroke.worker.kernels.triton.linear import prepare
from tests.support.twins import Pages, as_tensor, cos_sin_for, matrix, noise, poisoned, put
from tests.worker.kernels.test_attention import AWKWARD, ROUND, attend
from tests.worker.kernels.triton.harness import needs_gpu, twins
from tests.worker.kernels.triton.test_fp8 import assert_near, fp8_matrix, plain_linear

INDEXER = IndexerConfig(heads=4, dim=37, rope_dim=6, top_k=8, interleaved=True)


def assert_quantised_as_afterwards(gpu, x):
    if not gpu.quantises:
        pytest.skip("this card keeps activations in 16 bits")
    assert isinstance(x, Quantised)
    fused, separate, rows = prepare(gpu, x, 128), prepare(gpu, x.clone(), 128), len(x)
    assert fused is x.operand and separate is not x.operand
    assert torch.equal(fused.values[:rows].view(torch.uint8), separate.values[:rows].view(torch.uint8))
    assert torch.equal(fused.scales[:, :rows], separate.scales[:, :rows])


@pytest.mark.parametrize("width", [64, 300, 384])
def test_a_norm_quantises_its_result(width):
    kernels = twins("bfloat16", weight_group=128).tested
    norm = kernels.norm(noise(0, width) * 4.0 ** (torch.arange(width) // 128), 1e-5)
    assert_quantised_as_afterwards(
        kernels.gpu, norm.add(*(put(kernels, noise(seed, 5, width)) for seed in (1, 2)))
    )


def test_attention_of_few_rows_quantises_its_values():
    pair, config = twins("bfloat16", weight_group=128, processors=64), replace(ROUND, heads=2, value_dim=256)

    def run(kernels):
        return attend(kernels, config, Pages([150, 3], 16), [1, 1], 1, top_k=100)

    pair.assert_agree(run)
    assert_quantised_as_afterwards(pair.tested.gpu, run(pair.tested))


def test_values_of_several_routes_are_not_taken_for_quantised():
    config = replace(ROUND, heads=2, value_dim=128)
    capacity = 32 * 2 * (2 * 160 + 160)  # so the longer history is absorbed
    kernels = twins("bfloat16", weight_group=128, score_budget=capacity).tested
    with kernels.router.overruled(expand=True):
        assert not isinstance(attend(kernels, config, Pages([20, 40], 16), [3, 1], 0, None), Quantised)


@pytest.mark.parametrize(
    "config", [replace(ROUND, query_rank=256, rope_dim=6), AWKWARD], ids=["round", "awkward"]
)
@pytest.mark.parametrize("fp8", [False, True])
def test_one_pass_writes_what_three_would(config, fp8):
    kernels, pages = twins("bfloat16", fp8_latents=fp8, weight_group=128).tested, Pages([3, 18], 16)
    up = matrix(0, config.heads * (config.nope_dim + config.value_dim), config.latent_rank)
    operators = (
        kernels.attention(config, noise(1, config.latent_rank), 1e-5, up),
        kernels.indexer(INDEXER, noise(2, INDEXER.dim), noise(3, INDEXER.dim)),
        kernels.norm(noise(4, config.query_rank), 1e-5),
    )
    rows = pages.rows(kernels, padding=2)
    down, keys = (
        noise(5, 23, 3, width).to(kernels.device)
        for width in (config.query_rank + config.latent_rank + config.rope_dim, INDEXER.dim)
    )

    def write(writer, down, keys):
        latents = poisoned(kernels.latent_cache(config, 1, pages.blocks))
        index_keys = poisoned(kernels.index_cache(INDEXER, 1, pages.blocks))
        queries = writer(down, keys, cos_sin_for(kernels, rows, 6), latents, index_keys, rows)
        return queries, latents.view(torch.uint8), index_keys

    fused = write(kernels.cache_writer(config, *operators), down, keys)
    summed = (parts[:, 0] + parts[:, 1] + parts[:, 2] for parts in (down, keys))
    queries, *caches = write(SeparateCacheWriter(config.query_rank, *operators), *summed)
    assert all(map(torch.equal, fused[1:], caches))
    # The squares may be summed in another order, which can move a value to the next BF16 number.
    torch.testing.assert_close(as_tensor(fused[0]), as_tensor(queries), rtol=2**-7, atol=0)
    assert_quantised_as_afterwards(kernels.gpu, fused[0])


def test_partial_sums_add_up_to_the_product():
    kernels, weight, bias, x = twins("float32").tested, matrix(0, 40, 1024), noise(1, 40), noise(2, 3, 1024)
    parts = kernels.split_linear(weight, bias)(put(kernels, x))
    assert parts.shape == (3, 2, 40)
    assert_near(parts.sum(dim=1), x @ weight.values.float().T + bias, "float32")


def strict_scaled_mm(device, left, left_scales, right, right_scales):
    """What torch documents for cuBLAS's block-wise product."""
    (rows, depth), outputs = left.shape, right.shape[1]
    assert rows % 4 == depth // 128 % 4 == outputs % 16 == 0
    assert (left.stride(1), right.stride(0)) == (1, 1)
    assert (left_scales.shape, left_scales.stride()) == ((rows, depth // 128), (1, rows))
    assert (right_scales.shape, right_scales.stride()) == (
        (depth // 128, -(-outputs // 128)),
        (1, depth // 128),
    )
    left = left.float() * left_scales.repeat_interleave(128, 1)
    right = right.float() * right_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :outputs]
    return (left @ right).to(device.dtype)


@pytest.fixture
def with_cublas(monkeypatch):
    kernels = twins("bfloat16").tested
    if not kernels.gpu.has_cublas:
        monkeypatch.setattr(Device, "has_cublas", True)
        monkeypatch.setattr(Device, "scaled_mm", strict_scaled_mm)
    kernels.gpu.tiles = replace(kernels.gpu.tiles, most_without_cublas=4)
    return kernels


@pytest.mark.parametrize(
    ("inputs", "outputs", "taken"), [(512, 144, True), (384, 128, False), (512, 70, False)]
)
def test_cublas_takes_the_large_fp8_products_that_it_can(with_cublas, inputs, outputs, taken):
    weight, x = fp8_matrix(0, outputs, inputs), noise(1, 7, inputs) * 2.0 ** (torch.arange(inputs) // 128)
    linear = with_cublas.linear(weight)
    assert bool(linear.cublas) == (taken and with_cublas.gpu.family.cublas_fp8)
    assert_near(linear(put(with_cublas, x)), plain_linear(with_cublas, x, weight), "bfloat16")


def test_triton_takes_over_if_torch_refuses(with_cublas, monkeypatch):
    def refuse(*_):
        raise RuntimeError("Invalid scaling configuration")

    monkeypatch.setattr(Device, "scaled_mm", refuse)
    weight, x = fp8_matrix(0, 128, 512), noise(1, 7, 512)
    assert_near(
        with_cublas.linear(weight)(put(with_cublas, x)), plain_linear(with_cublas, x, weight), "bfloat16"
    )


@needs_gpu
def test_cublas_gives_logits_in_float32(with_cublas):
    weight, x = matrix(0, 1000, 512), noise(1, 300, 512)
    logits = with_cublas.vocabulary(weight).logits(put(with_cublas, x))
    assert_near(logits, x @ weight.values.float().T, "float32")
