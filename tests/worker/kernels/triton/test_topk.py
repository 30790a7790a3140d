"""Selection is exact however the scores lie, in one round and in two."""

from dataclasses import replace

import pytest
import torch

from fourstroke.worker.config.families import Tile
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.kernels.reference import indexer as reference
from fourstroke.worker.kernels.triton.topk import count_parts, top_positions
from tests.support.twins import Pages
from tests.worker.kernels.test_attention import assert_picks_the_best
from tests.worker.kernels.triton.harness import needs_gpu, twins

SHAPES = {
    "spread": lambda noise: noise * 1e3,
    "few values": lambda noise: noise.round(),  # with both zeros
    "negative": lambda noise: -noise.abs(),
    "last bits": lambda noise: 1 + (noise * 3).round() * 2**-23,
    "all equal": torch.zeros_like,
    "rising": lambda noise: noise.sort().values,
    "few lanes": lambda noise: noise + 10 * (torch.arange(noise.shape[1]) % 64 < 4),
    "infinite": lambda noise: noise.where(noise < 2, torch.inf),
}


def assert_selects(shape, lengths, top_k, rounds, lanes=None):
    gpu = twins("float32", processors=64).tested.gpu
    if lanes:
        gpu.tiles = replace(gpu.tiles, scan=Tile(columns=lanes))
    scores = SHAPES[shape](
        torch.randn(len(lengths), max(lengths), generator=torch.Generator().manual_seed(0))
    )
    positions = torch.tensor(lengths, dtype=torch.int32) - 1
    expected = reference.top_positions(scores, positions, top_k)
    scores[torch.arange(max(lengths)) > positions[:, None]] = torch.nan
    topk_indices = gpu.empty(len(lengths), top_k, dtype=torch.int32).fill_(12345)
    assert (count_parts(gpu, len(lengths), max(lengths), top_k) > 1) == (rounds == 2)
    top_positions(gpu, scores.to(gpu.place), positions.to(gpu.place), topk_indices, 0)
    assert torch.equal(topk_indices.cpu().long(), expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_one_round(shape):
    assert_selects(shape, [0, 299, 300, 301, 4700], top_k=300, rounds=1)


@pytest.mark.parametrize("shape", SHAPES)
def test_two_rounds(shape):
    assert_selects(shape, [0, 5, 65, 200], top_k=8, rounds=2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("top_k", "rounds"), [(16, 2), (31, 1), (40, 1)], ids=["aligned", "odd", "no shortlist"]
)
def test_histories_of_many_steps(shape, top_k, rounds):
    assert_selects(shape, [64, 65, 300, 480], top_k, rounds, lanes=64)


def test_scores_that_are_not_numbers_still_give_positions():
    gpu = twins("float32").tested.gpu
    gpu.tiles = replace(gpu.tiles, scan=Tile(columns=64))
    scores = torch.randn(3, 240, generator=torch.Generator().manual_seed(0))
    scores[0], scores[1, ::2], scores[2, 5] = torch.nan, -torch.nan, torch.nan
    topk_indices = gpu.empty(3, 16, dtype=torch.int32).fill_(12345)
    top_positions(
        gpu, scores.to(gpu.place), torch.full((3,), 239, dtype=torch.int32).to(gpu.place), topk_indices, 0
    )
    for own in topk_indices.tolist():
        assert own == sorted(set(own) & set(range(240)))


@needs_gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_a_million_tokens(shape):
    assert_selects(shape, [1 << 20, (1 << 20) - 1, 70_000, 2049], top_k=2048, rounds=2)


def test_a_history_is_scored_in_parts():
    config, pages = IndexerConfig(heads=4, dim=32, rope_dim=16, top_k=64, interleaved=True), Pages([600], 16)
    pair = twins("bfloat16", processors=64)
    assert_picks_the_best(pair, config, pages, [1], 0)
