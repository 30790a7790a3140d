"""Each route of attention against the reference, and the choice among them."""

from dataclasses import replace

import pytest
import torch

from fourstroke.worker.config.families import FAMILIES, Tile
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.kernels.interface import ForwardBatch, Span
from fourstroke.worker.kernels.reference.basics import read_pages, rotate
from fourstroke.worker.kernels.triton.attention import Router
from fourstroke.worker.kernels.triton.expanded import Expansion
from fourstroke.worker.kernels.triton.meta_device import MetaDevice
from fourstroke.worker.kernels.triton.row_groups import lone_and_grouped
from tests.support.twins import Pages, as_tensor, cos_sin_for, matrix, noise, poisoned, put
from tests.worker.kernels.test_attention import AWKWARD, ROUND, assert_picks_the_best, attend
from tests.worker.kernels.triton.glm import GLM
from tests.worker.kernels.triton.harness import needs_gpu, twins


@pytest.mark.parametrize("top_k", [None, 24], ids=["dense", "masked"])
@pytest.mark.parametrize(
    ("config", "dtype", "fp8"),
    [(ROUND, "bfloat16", True), (replace(AWKWARD, heads=3, nope_dim=21), "float32", False)],
    ids=["round", "awkward"],
)
def test_expanded_attention(config, dtype, fp8, top_k):
    pair, pages = twins(dtype, fp8_latents=fp8), Pages([16, 5, 70], 16)
    with pair.tested.router.overruled(expand=True):
        pair.assert_agree(
            lambda kernels: attend(kernels, replace(config, heads=3), pages, [16, 1, 40], 1, top_k)
        )


def test_expansions_that_exceed_the_budget_are_cut_or_absorbed():
    config, pages = replace(ROUND, heads=2), Pages([30, 40, 90, 20], 16)
    pair = twins("float32", score_budget=64 * 4 * (2 * 64 + 160))
    router = pair.tested.router
    with router.overruled(expand=True):
        routes = router.routes(pages.rows(pair.tested, [4, 4, 2, 4]), config, 8)
        pair.assert_agree(lambda kernels: attend(kernels, config, pages, [4, 4, 2, 4], 0, 8))
    assert [type(route) for route in routes] == [Expansion, Expansion, range, Expansion]


@pytest.mark.parametrize("processors", [1, 4, 64], ids=["whole", "split", "few rows"])
def test_the_log_sum_exp_is_that_of_the_scores(processors):
    config, pages = replace(ROUND, heads=3), Pages([150, 2], 16)
    kernels = twins("float32", processors=processors).tested
    up = matrix(0, config.heads * 64, config.latent_rank)
    attention = kernels.attention(config, torch.ones(config.latent_rank), 1e-5, up)
    cache, history = poisoned(kernels.latent_cache(config, 1, pages.blocks)), pages.rows(kernels)
    attention.store(put(kernels, noise(1, 152, 160)), cos_sin_for(kernels, history, 32), cache, history)
    rows, queries = pages.rows(kernels, [1, 1], padding=1), noise(2, 3, config.heads, 64)
    cos_sin = cos_sin_for(kernels, rows, 32)
    values, log_sums = map(
        as_tensor, attention.attend_part(put(kernels, queries.flatten(1)), None, cos_sin, cache, rows)
    )

    key_up, value_up = up.dense().float().view(config.heads, 64, -1).split(32, dim=1)
    wide = torch.cat(
        [
            torch.einsum("rhn,hnl->rhl", queries[..., :32], key_up),
            rotate(queries[..., 32:], cos_sin.cpu(), True),
        ],
        2,
    )
    for row, length in enumerate(pages.lengths):
        keys = read_pages(cache.cpu(), torch.from_numpy(pages.tables[row]), torch.arange(length))
        scores = wide[row] @ keys.T * config.softmax_scale
        torch.testing.assert_close(log_sums[row], scores.logsumexp(1))
        mixed = scores.softmax(1) @ keys[:, :128]
        torch.testing.assert_close(values[row], torch.einsum("hl,hvl->hv", mixed, value_up).flatten())
    assert log_sums[2].eq(-torch.inf).all()
    assert values[2].eq(0).all()


@pytest.mark.parametrize("fp8", [False, True])
def test_a_split_decode_at_the_width_of_glm(fp8):
    config, pages = replace(GLM.attention, heads=8), Pages([200], 64)
    pair = twins("bfloat16", fp8_latents=fp8, block_size=64)
    pair.assert_agree(lambda kernels: attend(kernels, config, pages, [1], 1, top_k=130))


@pytest.mark.parametrize("top_k", [None, 40])
def test_a_graph_expands_the_new_prompts_that_it_finds(top_k):
    """A decode, a prompt with history, two new prompts of which one passes top_k, and padding."""
    config, pages, last = replace(ROUND, heads=2), Pages([9, 60, 55, 36], 16), [1, 37, 55, 36]
    pair = twins("float32")
    pair.tested.gpu.tiles = replace(pair.tested.gpu.tiles, least_to_expand=64, expanded=Tile(16, 16))
    pages.spans = False
    pair.assert_agree(lambda kernels: attend(kernels, config, pages, last, 15, top_k))
    _, expansion = pair.tested.router.routes(pages.rows(pair.tested, last, 15), config, top_k)
    used = [[112, 16, 19, 93], [96, 16, 3, 93], [64, 16, 26, 38], [48, 16, 10, 38]]
    assert [tile for tile in expansion.tiles.tolist() if tile[1]] == [
        tile for tile in used if not top_k or tile[2] + 16 <= top_k
    ]


def test_a_graph_scores_lone_rows_and_runs_with_their_own_tiles():
    config = IndexerConfig(heads=32, dim=32, rope_dim=16, top_k=8, interleaved=True)
    pages, pair = Pages([30, 31, 50, 20], 16), twins("bfloat16")
    pages.spans = False
    assert_picks_the_best(pair, config, pages, [1, 1, 11, 2], 1)
    lone, grouped = lone_and_grouped(pages.rows(pair.tested, [1, 1, 11, 2], 1))
    assert lone.positions.tolist() == [29, 30, *[-1] * 14]
    assert grouped.positions.tolist() == [-1, -1, *range(39, 50), 18, 19, -1]


@pytest.mark.parametrize("processors", [1, 64], ids=["whole", "split"])
def test_heads_of_two_ranks_are_mixed_together(processors):
    """Doubling the heads stands for the exchange, and the second half must give what `attend` would."""
    pair = twins("bfloat16", fp8_latents=True, processors=processors)
    operator = pair.tested.attention

    def in_three_steps(config, *weights):
        own = operator(config, *weights)

        def attend_in_steps(queries, *rest):
            absorbed = own.absorb(queries)
            mixed = own.mix(torch.cat([-absorbed, absorbed], dim=1), *rest)
            return own.project(mixed[:, config.heads :].contiguous())

        own.attend = attend_in_steps
        return own

    pair.tested.attention = in_three_steps
    pair.assert_agree(
        lambda kernels: attend(kernels, replace(AWKWARD, heads=3), Pages([150, 9], 16), [3, 1], 1, 100)
    )


def test_float16():
    pages = Pages([40], 16)
    actual, expected = twins("float16").both(lambda kernels: attend(kernels, ROUND, pages, [2], 1, top_k=32))
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-3 * expected.abs().max().item())


@needs_gpu
@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("expand", [False, True])
def test_attention_at_the_size_of_glm(heads, fp8, expand):
    config, pages = replace(GLM.attention, heads=heads), Pages([2049, 3000, 100], 64)
    pair = twins("bfloat16", fp8_latents=fp8, block_size=64, score_budget=512 << 20)
    with pair.tested.router.overruled(expand):
        pair.assert_agree(lambda kernels: attend(kernels, config, pages, [1, 130, 100], 3, top_k=2048))


@needs_gpu
def test_the_indexer_at_the_size_of_glm():
    pages = Pages([40_000, 2049, 5000], 64)
    pair = twins("bfloat16", block_size=64, score_budget=512 << 20)
    assert_picks_the_best(pair, GLM.indexer, pages, [1, 1, 70], 2)


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize(
    ("first_position", "rows", "route"),
    [
        (0, 2048, "dense MHA"),
        (2048, 2048, "masked MHA"),
        (60_000, 2048, "sparse MQA"),
        (3000, 8, "sparse MQA"),
        (100, 1, "sparse MQA"),
    ],
)
def test_the_cheapest_route_is_taken(heads, first_position, rows, route):
    device = MetaDevice(FAMILIES["sm90"], torch.bfloat16)
    column = device.empty(rows, dtype=torch.int32)
    step = ForwardBatch(
        column, column, column, column, [Span(0, rows, first_position, 0)], first_position + rows
    )
    [taken] = Router(device, 1 << 40).routes(step, replace(GLM.attention, heads=heads), 2048)
    if isinstance(taken, Expansion):
        masked = taken.marks(device.empty(rows, 2048, dtype=torch.int32), column) is not None
        assert route == ("masked MHA" if masked else "dense MHA")
    else:
        assert route == "sparse MQA"
