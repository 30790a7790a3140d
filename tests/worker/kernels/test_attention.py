"""The indexer and attention against the reference, with NaN in unused slots and junk in unused indices."""

from dataclasses import replace

import pytest
import torch

from fourstroke.worker.config.model import AttentionConfig, IndexerConfig
from fourstroke.worker.kernels.reference.attention import pack_latents
from fourstroke.worker.kernels.reference.basics import ReferenceNorm
from tests.support.twins import JUNK, Pages, as_tensor, cos_sin_for, matrix, noise, poisoned, put

ROUND = AttentionConfig(16, 32, 128, 32, 32, 32, softmax_scale=0.125, interleaved=True, has_bias=False)
AWKWARD = AttentionConfig(19, 32, 139, 7, 6, 11, softmax_scale=0.3, interleaved=False, has_bias=False)

# (lengths, rows of each that run, padding rows)
BATCHES = {
    "decode": ([1, 16, 17, 600], [1, 1, 1, 1], 2),
    "mixed": ([33, 48, 5, 290], [33, 1, 0, 30], 3),
}


def random_topk(positions, top_k):
    generator = torch.Generator().manual_seed(0)
    topk_indices = torch.full((len(positions), top_k), JUNK, dtype=torch.int32)
    for row, position in enumerate(positions.tolist()):
        chosen = torch.randperm(position + 1, generator=generator)[:top_k].sort().values
        topk_indices[row, : len(chosen)] = chosen
    return topk_indices


def latents_clear_of_ties(config, norm_weight, count):
    """Rows with no value so near the middle of two FP8 codes that the norm's last place would pick one."""
    latents = noise(2, 2 * count, config.latent_rank + config.rope_dim)
    normed = ReferenceNorm(norm_weight, 1e-5)(latents[:, : config.latent_rank])
    low, high = (
        pack_latents(normed * gain, latents[:, config.latent_rank :], config) for gain in (1 - 1e-6, 1 + 1e-6)
    )
    return latents[(low == high).all(dim=1)][:count]


def attend(kernels, config, pages, last, padding, top_k):
    up = matrix(0, config.heads * (config.nope_dim + config.value_dim), config.latent_rank)
    norm_weight = 1 + noise(1, config.latent_rank, scale=0.1)
    attention = kernels.attention(config, norm_weight, 1e-5, up)
    cache = poisoned(kernels.latent_cache(config, 1, pages.blocks))
    history = pages.rows(kernels, padding=padding)
    latents = latents_clear_of_ties(config, norm_weight, len(history.positions))
    attention.store(put(kernels, latents), cos_sin_for(kernels, history, config.rope_dim), cache, history)

    rows = pages.rows(kernels, last, padding)
    queries = noise(3, len(rows.positions), config.heads * (config.nope_dim + config.rope_dim))
    topk_indices = put(kernels, random_topk(as_tensor(rows.positions), top_k)) if top_k else None
    return attention.attend(
        put(kernels, queries), topk_indices, cos_sin_for(kernels, rows, config.rope_dim), cache, rows
    )


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("config", "block_size", "top_k", "fp8"),
    [(ROUND, 16, None, False), (ROUND, 128, 32, True), (AWKWARD, 24, 281, False), (AWKWARD, 16, None, True)],
    ids=["dense", "sparse fp8", "awkward sparse", "awkward dense fp8"],
)
def test_attention(make_twins, batch, config, block_size, top_k, fp8):
    lengths, last, padding = BATCHES[batch]
    pages = Pages(lengths, block_size)
    twins = make_twins(fp8_latents=fp8, block_size=block_size)
    twins.assert_agree(lambda kernels: attend(kernels, config, pages, last, padding, top_k))


def select(kernels, config, pages, last, padding, head_weights=1.0, method="select"):
    indexer = kernels.indexer(config, 1 + noise(0, config.dim, scale=0.1), noise(1, config.dim, scale=0.1))
    cache = poisoned(kernels.index_cache(config, 1, pages.blocks))
    history = pages.rows(kernels, padding=padding)
    keys = noise(2, len(history.positions), config.dim)
    indexer.store(put(kernels, keys), cos_sin_for(kernels, history, config.rope_dim), cache, history)

    rows = pages.rows(kernels, last, padding)
    queries = put(kernels, noise(3, len(rows.positions), config.heads * config.dim))
    weights = put(kernels, noise(4, len(rows.positions), config.heads) * head_weights)
    return getattr(indexer, method)(
        queries, weights, cos_sin_for(kernels, rows, config.rope_dim), cache, rows
    )


def score_error(twins, config):
    """The most that the order and the precision of sums can move a score of `select`'s inputs.

    Hopper's tensor cores cut each of a dot product's FP8 terms to 13 bits of the largest, which for unit
    normal values is about 8. Elsewhere sums are float32. A score weighs the dot products by
    about 0.8 * heads / sqrt(heads * dim) in all.
    """
    narrow = twins.tested.device.type == "cuda" and twins.formats.fp8_index
    return 8 * config.dim * 2.0 ** (-13 if narrow else -23) * 0.8 * (config.heads / config.dim) ** 0.5


def assert_picks_the_best(twins, config, pages, last, padding, tested_config=None):
    """By the reference's scores, no position that is left out beats a pick by more than rounding explains."""
    topk_indices = as_tensor(select(twins.tested, tested_config or config, pages, last, padding))
    everything = replace(config, top_k=max(pages.lengths))
    seen, scores = select(twins.reference, everything, pages, last, padding, method="local_topk")
    for own, history, row_scores in zip(
        topk_indices.tolist(), (seen >= 0).sum(dim=1).tolist(), scores, strict=True
    ):
        count = min(history, config.top_k)
        best, rest = own[:count], sorted(set(range(history)) - set(own))
        assert best == sorted(set(best) & set(range(history)))
        assert own[count:] == [-1] * (config.top_k - count)
        if rest:
            assert row_scores[rest].max() - row_scores[best].min() <= 2 * score_error(twins, config), (
                "outscored"
            )


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("config", "block_size", "budget"),
    [
        (IndexerConfig(heads=32, dim=128, rope_dim=64, top_k=16, interleaved=True), 64, 1 << 20),
        (IndexerConfig(heads=17, dim=37, rope_dim=6, top_k=21, interleaved=False), 24, 30_000),
    ],
    ids=["round", "awkward, in chunks"],
)
def test_indexer_picks_the_best_positions(make_twins, batch, config, block_size, budget):
    lengths, last, padding = BATCHES[batch]
    pages = Pages(lengths, block_size)
    twins = make_twins(block_size=block_size, score_budget=budget)
    assert_picks_the_best(twins, config, pages, last, padding)


def test_topk_indices_of_a_slightly_wrong_indexer_are_noticed(make_twins):
    config = IndexerConfig(heads=32, dim=128, rope_dim=8, top_k=16, interleaved=True)
    with pytest.raises(AssertionError, match="outscored"):
        assert_picks_the_best(
            make_twins(), config, Pages([200], 16), [8], 0, replace(config, interleaved=False)
        )


def test_among_equal_scores_the_later_positions_win(make_twins):
    config = IndexerConfig(heads=16, dim=32, rope_dim=16, top_k=8, interleaved=True)
    pages = Pages([50], 16)
    for topk_indices in make_twins().both(
        lambda kernels: select(kernels, config, pages, [2], 0, head_weights=0.0)
    ):
        assert topk_indices.tolist() == [list(range(41, 49)), list(range(42, 50))]
