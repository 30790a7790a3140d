"""Offsets past 2^31 elements, and more rows than the short side of a launch grid holds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.model import ExpertsConfig, IndexerConfig
from fourstroke.worker.kernels.triton.activations import Operand
from fourstroke.worker.kernels.triton.expert_down import FusedDown
from fourstroke.worker.kernels.triton.jit import INTERPRETED
from fourstroke.worker.kernels.triton.matmul import Matrices, Product
from fourstroke.worker.kernels.triton.norm import rms_norm
from fourstroke.worker.kernels.triton.schedule import Schedule
from tests.support.twins import Pages, as_tensor, matrix, mlp_weights, noise, put
from tests.worker.kernels.test_attention import ROUND, attend, select
from tests.worker.kernels.triton.harness import free_gpu_bytes, needs_gpu, twins

FAR = 1 << 31
MANY = 70_000
INDEXER = IndexerConfig(heads=16, dim=32, rope_dim=16, top_k=8, interleaved=True)


def untouched(kernels, elements, dtype):
    """On the host a page of memory costs nothing until it is written."""
    if not INTERPRETED and free_gpu_bytes() < elements * dtype.itemsize + (1 << 30):
        pytest.skip("the GPU is too small")
    return kernels.gpu.empty(elements, dtype=dtype)


class HighPages:
    """Kernels whose operators find each cache 2^31 elements into a larger one."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        return getattr(self._kernels, name)

    def latent_cache(self, *sizes):
        return self._move_up(self._kernels.latent_cache(*sizes))

    def index_cache(self, *sizes):
        return self._move_up(self._kernels.index_cache(*sizes))

    def attention(self, *parts):
        return self._redirect(self._kernels.attention(*parts), "store", "attend")

    def indexer(self, *parts):
        return self._redirect(self._kernels.indexer(*parts), "store", "select")

    def _move_up(self, cache):
        page = cache[0, 0]
        self._skipped = FAR // page.numel() + 1
        elements = (self._skipped + cache.shape[1]) * page.numel()
        self._whole = untouched(self._kernels, elements, cache.dtype).view(-1, *page.shape)
        return self._whole[None, self._skipped :]

    def _redirect(self, operator, *methods):
        def redirected(method):
            def call(*args):
                *inputs, _, rows = args
                return method(
                    *inputs, self._whole, replace(rows, block_tables=rows.block_tables + self._skipped)
                )

            return call

        for name in methods:
            setattr(operator, name, redirected(getattr(operator, name)))
        return operator


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("expand", [False, True])
def test_attention_on_high_pages(fp8, expand):
    kernels, pages, config = (
        twins("bfloat16", fp8_latents=fp8).tested,
        Pages([20], 16),
        replace(ROUND, heads=2),
    )
    with kernels.router.overruled(expand):
        low, high = (attend(each, config, pages, [2], 0, top_k=8) for each in (kernels, HighPages(kernels)))
    assert torch.equal(low, high)


def test_the_indexer_on_high_pages():
    kernels, pages = twins("bfloat16").tested, Pages([40], 16)
    assert torch.equal(*(select(each, INDEXER, pages, [2], 0) for each in (kernels, HighPages(kernels))))


def test_rows_that_lie_far_apart():
    kernels = twins("bfloat16").tested
    near = put(kernels, noise(0, 3, 32))
    far = untouched(kernels, FAR + 64, torch.bfloat16).as_strided((3, 32), (FAR // 2 + 16, 1)).copy_(near)
    for operator in (kernels.norm(noise(1, 32), 1e-5), kernels.linear(matrix(2, 5, 32))):
        assert torch.equal(operator(near), operator(far))


def test_an_expert_whose_weights_lie_high():
    kernels = twins("bfloat16").tested
    gpu, x, weight = kernels.gpu, put(kernels, noise(0, 1, 64)), matrix(1, 64, 32)
    stack = untouched(kernels, FAR + 2048, torch.bfloat16).view(-1, 64, 32)
    stack[0] = stack[-1] = weight.values
    product = Product(gpu, Matrices(stack), gpu.tiles.few_experts.up, slots=1)
    fused = FusedDown.of(gpu, Matrices(stack), gpu.tiles.few_experts.down, slots=1)
    low, high = (
        Schedule(None, kernels.array(np.array([each], np.int32)), 1, 1) for each in (0, len(stack) - 1)
    )
    out = gpu.empty(1, 64)
    product(Operand(x[:, :32]), out, high)
    assert torch.equal(out, kernels.linear(weight)(x[:, :32]))
    assert torch.equal(fused(x, low), fused(x, high))


def test_a_grid_past_the_limits_is_refused():
    with pytest.raises(ValueError, match="exceeds CUDA's limits"):
        twins("float32").tested.gpu.launch(rms_norm, (1, 65536), Tile())


@needs_gpu
def test_many_rows_through_the_layers():
    config = ExpertsConfig(
        8, 2, width=32, shared_width=32, groups=1, chosen_groups=1, normalise=True, scale=2.5
    )
    pair, x = twins("float32"), noise(0, 35, 64).repeat(MANY // 35, 1)
    pair.assert_agree(lambda kernels: kernels.norm(noise(1, 64), 1e-5)(put(kernels, x)))

    def run(kernels):
        routed = [mlp_weights(10 + 3 * expert, 64, 32) for expert in range(8)]
        experts = kernels.experts(config, matrix(2, 8, 64), noise(3, 8), routed.__getitem__, routed[0])
        return experts(put(kernels, x))

    pair.assert_agree(run)


@needs_gpu
@pytest.mark.parametrize("expand", [False, True])
def test_many_rows_through_attention(expand):
    pair, pages = twins("float32", score_budget=256 << 20), Pages([70] * (MANY // 70), 16)
    with pair.tested.router.overruled(expand):
        pair.assert_agree(lambda kernels: attend(kernels, replace(ROUND, heads=2), pages, None, 0, top_k=8))


@needs_gpu
def test_many_rows_through_the_indexer():
    pair, pages = twins("float32", score_budget=256 << 20), Pages([70] * (MANY // 70), 16)
    actual, expected = pair.both(lambda kernels: as_tensor(select(kernels, INDEXER, pages, None, 0)))
    assert (actual != expected).any(dim=1).sum() <= MANY // 2000  # near-ties, which so many rows must hold
