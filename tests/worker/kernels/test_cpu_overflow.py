"""A cached value that is not finite reaches every row that attends to it, and no other."""

import numpy as np
import pytest
import torch

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import AttentionConfig, GroupedConfig, IndexerConfig
from tests.support.twins import Pages, cos_sin_for, matrix, noise, poisoned

pytest.importorskip("numba")

from fourstroke.worker.kernels.cpu import CpuKernels

LATENT = AttentionConfig(3, 32, 139, 7, 6, 11, softmax_scale=0.3, interleaved=False, has_bias=False)
GROUPED = GroupedConfig(2, 1, 24)
INDEXER = IndexerConfig(heads=4, dim=37, rope_dim=6, top_k=4, interleaved=False)
LENGTH = 300  # more than one split
PAGES = Pages([LENGTH, 20], 16)
NOT_FINITE = [np.nan, -np.nan, np.inf, -np.inf]
PLACES = [0, 21, 290]


@pytest.fixture(params=["float32", "bfloat16", "bfloat16 by floats"])
def make_kernels(request):
    """BF16 takes the products that this processor prefers, or those of one that has only floats."""

    def make(fp8=False):
        kernels = CpuKernels(Formats(request.param.split()[0], fp8, 16), 1 << 20)
        if request.param.endswith("floats"):
            kernels.machine.integer = False
        return kernels

    return make


def inputs(seed, width, place=0, channel=0, value=None):
    values = noise(seed, sum(PAGES.lengths), width).numpy()
    if value is not None:
        values[place, channel] = value
    return values


def attend_latents(kernels, latents, last=None, topk_indices=None):
    up = matrix(0, LATENT.heads * (LATENT.nope_dim + LATENT.value_dim), LATENT.latent_rank)
    attention = kernels.attention(LATENT, torch.ones(LATENT.latent_rank), 1e-5, up)
    cache, history = poisoned(kernels.latent_cache(LATENT, 1, PAGES.blocks)), PAGES.rows(kernels)
    attention.store(latents, cos_sin_for(kernels, history, LATENT.rope_dim), cache, history)
    rows = PAGES.rows(kernels, last)
    queries = inputs(1, LATENT.heads * (LATENT.nope_dim + LATENT.rope_dim))[: len(rows.positions)]
    return attention.attend(queries, topk_indices, cos_sin_for(kernels, rows, LATENT.rope_dim), cache, rows)


def assert_only_spoils(spoiled, result, clean):
    assert np.isfinite(clean).all() and np.isnan(result[spoiled]).all()
    assert np.array_equal(np.delete(result, spoiled, axis=0), np.delete(clean, spoiled, axis=0))


@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize("channel", [5, 138, 140], ids=["latent", "last group", "rotary"])
def test_latents(make_kernels, fp8, channel):
    kernels, width = make_kernels(fp8), LATENT.latent_rank + LATENT.rope_dim
    picks = np.array([[1, 21], [1, 22], [21, 290]], np.int32)
    for last, topk_indices, spoiled_by_place in [
        (None, None, {place: range(place, LENGTH) for place in PLACES}),
        ([1, 1], None, {place: [0] for place in PLACES}),
        ([3, 0], picks, {21: [0, 2], 290: [2]}),
    ]:
        clean = attend_latents(kernels, inputs(0, width), last, topk_indices)
        for place, spoiled in spoiled_by_place.items():
            for value in NOT_FINITE:
                result = attend_latents(kernels, inputs(0, width, place, channel, value), last, topk_indices)
                assert_only_spoils(spoiled, result, clean)


def attend_grouped(kernels, projected):
    """A prefill, and then each request's last row again as a decode."""
    attention = kernels.grouped_attention(GROUPED, None, 1e-5)
    cache = poisoned(kernels.grouped_cache(GROUPED, 1, PAGES.blocks))
    steps = [(projected, PAGES.rows(kernels)), (projected[[LENGTH - 1, -1]], PAGES.rows(kernels, [1, 1]))]
    return [attention(x, cos_sin_for(kernels, rows, GROUPED.dim), cache, rows) for x, rows in steps]


@pytest.mark.parametrize("channel", [48, 71, 72, 95], ids=["key", "key's end", "value", "value's end"])
def test_grouped_keys_and_values(dtype, channel):
    kernels, width = CpuKernels(Formats(dtype, False, 16), 1 << 20), 4 * GROUPED.dim
    clean_prefill, clean_decode = attend_grouped(kernels, inputs(0, width))
    for place in PLACES:
        for value in NOT_FINITE:
            prefill, decode = attend_grouped(kernels, inputs(0, width, place, channel, value))
            assert_only_spoils(range(place, LENGTH), prefill, clean_prefill)
            assert_only_spoils([0], decode, clean_decode)


def test_a_value_that_only_bf16_cannot_hold():
    kernels, width = CpuKernels(Formats("bfloat16", False, 16), 1 << 20), 4 * GROUPED.dim
    clean, held, beyond = (
        attend_grouped(kernels, inputs(0, width, 21, 72, value))[0]
        for value in (None, torch.finfo(torch.bfloat16).max, torch.finfo(torch.float32).max)
    )
    assert not np.isnan(held).any()
    assert_only_spoils(range(21, LENGTH), beyond, clean)


@pytest.mark.parametrize("value", NOT_FINITE)
def test_an_index_key_is_picked_so_that_its_latent_is_read(dtype, value):
    kernels = CpuKernels(Formats(dtype, False, 16), 1 << 20)
    indexer = kernels.indexer(INDEXER, torch.ones(INDEXER.dim), torch.zeros(INDEXER.dim))
    cache, rows = poisoned(kernels.index_cache(INDEXER, 1, PAGES.blocks)), PAGES.rows(kernels)
    cos_sin = cos_sin_for(kernels, rows, INDEXER.rope_dim)
    indexer.store(inputs(0, INDEXER.dim, 21, 9, value), cos_sin, cache, rows)
    queries, weights = inputs(1, INDEXER.heads * INDEXER.dim), inputs(2, INDEXER.heads)
    picked = (indexer.select(queries, weights, cos_sin, cache, rows) == 21).any(axis=1)
    assert np.flatnonzero(picked).tolist() == list(range(21, LENGTH))
