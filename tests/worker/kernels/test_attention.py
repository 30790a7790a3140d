"""The indexer and attention against the reference, with NaN in every unused slot and junk in unused picks."""

import pytest
import torch

from fourstroke.worker.kernels.reference.attention import pack_latents
from fourstroke.worker.kernels.reference.basics import ReferenceNorm
from fourstroke.worker.models.config import AttentionConfig, IndexerConfig
from tests.support.twins import JUNK, Pages, as_tensor, matrix, noise, poisoned, put, turns_for

ROUND = AttentionConfig(16, 32, 128, 32, 32, 32, softmax_scale=0.125, interleaved=True, has_bias=False)
AWKWARD = AttentionConfig(19, 32, 139, 7, 6, 11, softmax_scale=0.3, interleaved=False, has_bias=False)

# (lengths, rows of each that run, padding rows)
BATCHES = {
    "decode": ([1, 16, 17, 600], [1, 1, 1, 1], 2),
    "mixed": ([33, 48, 5, 290], [33, 1, 0, 30], 3),
}


def random_picks(positions, top_k):
    generator = torch.Generator().manual_seed(0)
    picks = torch.full((len(positions), top_k), JUNK, dtype=torch.int32)
    for row, position in enumerate(positions.tolist()):
        chosen = torch.randperm(position + 1, generator=generator)[:top_k].sort().values
        picks[row, : len(chosen)] = chosen
    return picks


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
    attention.store(put(kernels, latents), turns_for(kernels, history, config.rope_dim), cache, history)

    rows = pages.rows(kernels, last, padding)
    queries = noise(3, len(rows.positions), config.heads * (config.nope_dim + config.rope_dim))
    picks = put(kernels, random_picks(as_tensor(rows.positions), top_k)) if top_k else None
    return attention.attend(
        put(kernels, queries), picks, turns_for(kernels, rows, config.rope_dim), cache, rows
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


def select(kernels, config, pages, last, padding, head_weights=1.0):
    indexer = kernels.indexer(config, 1 + noise(0, config.dim, scale=0.1), noise(1, config.dim, scale=0.1))
    cache = poisoned(kernels.index_cache(config, 1, pages.blocks))
    history = pages.rows(kernels, padding=padding)
    keys = noise(2, len(history.positions), config.dim)
    indexer.store(put(kernels, keys), turns_for(kernels, history, config.rope_dim), cache, history)

    rows = pages.rows(kernels, last, padding)
    queries = put(kernels, noise(3, len(rows.positions), config.heads * config.dim))
    weights = put(kernels, noise(4, len(rows.positions), config.heads) * head_weights)
    return indexer.select(queries, weights, turns_for(kernels, rows, config.rope_dim), cache, rows)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("config", "block_size", "budget"),
    [
        (IndexerConfig(heads=32, dim=128, rope_dim=64, top_k=16, interleaved=True), 64, 1 << 20),
        (IndexerConfig(heads=17, dim=37, rope_dim=6, top_k=21, interleaved=False), 24, 30_000),
    ],
    ids=["round", "awkward, in chunks"],
)
def test_indexer_picks_the_same_positions(make_twins, batch, config, block_size, budget):
    lengths, last, padding = BATCHES[batch]
    pages = Pages(lengths, block_size)
    twins = make_twins(block_size=block_size, score_budget=budget)
    assert torch.equal(*twins.both(lambda kernels: select(kernels, config, pages, last, padding)))


def test_among_equal_scores_the_later_positions_win(make_twins):
    config = IndexerConfig(heads=16, dim=32, rope_dim=16, top_k=8, interleaved=True)
    pages = Pages([50], 16)
    for picks in make_twins().both(lambda kernels: select(kernels, config, pages, [2], 0, head_weights=0.0)):
        assert picks.tolist() == [list(range(41, 49)), list(range(42, 50))]
