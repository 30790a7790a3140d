"""Each way of sharing out a model gives what one rank gives. The ranks are threads."""

from functools import cache

import pytest

from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.kernels.reference.experts import ReferenceExperts
from fourstroke.worker.model.attention import IndexerLayer
from fourstroke.worker.model.sequence_parallel import RowSplit
from tests.support.checkpoints import (
    CONFIG,
    random_tokens,
    write_checkpoint,
)
from tests.support.late import run_late
from tests.support.quantised import write_quantised
from tests.support.relatives import write_relative
from tests.worker.distributed.checkpoints import AWKWARD, quantise
from tests.worker.distributed.ranks import settings_of
from tests.worker.driver import Answer, Driver
from tests.worker.runner.spec_decode.drafting import Engine, speculative, write_with_draft

K = CONFIG["index_topk"]
# One ends before every DCP rank has a token, one crosses K while decoding, and one overfills each rank's K.
PROMPTS = [random_tokens(seed, length) for seed, length in enumerate([1, K - 1, 5 * K + 3])]


def generate(folder, backend, prompt_logprobs=0, **flags):
    driver = Driver(folder, attention_backend=backend, **{"dtype": "float32"} | flags)
    return driver.generate(PROMPTS, 4, chunk=61, prompt_logprobs=prompt_logprobs, temperature=1, seed=1)


alone = cache(generate)


def assert_alike(answers, expected):
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.tokens == wanted.tokens
        assert answer.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **AWKWARD)


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("tp4", "reference"),
        ("pp3", "reference"),
        ("dp2", "reference"),
        ("dp4 ep", "reference"),  # one DP rank never has a request
        ("tp4 dcp4 ep", "reference"),
        ("tp2 dcp2 dp2 pp2 ep", "reference"),
        ("tp4 dcp2", "cpu"),
        ("tp2 dp2", "cpu"),
        ("tp2 dcp2 dp2 pp2 ep", "cpu"),
    ],
)
def test_a_layout_gives_what_one_rank_gives(folder, ranks, layout, backend):
    assert_alike(generate(folder, backend, start=ranks.start, **settings_of(layout)), alone(folder, backend))


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("tp4", "reference"),
        ("tp2 pp3", "reference"),
        ("tp4 dcp2 ep", "reference"),
        ("tp2 dp2 pp2 ep", "reference"),
        ("tp4 pp2", "cpu"),
        ("tp2 dcp2 dp2", "cpu"),
    ],
)
def test_steps_that_are_split_by_rows(folder, ranks, monkeypatch, layout, backend):
    """Even steps of two rows are split, so some ranks have only padding."""
    selected, attended = [], set()
    select, attend = IndexerLayer.__call__, RowSplit.attend
    monkeypatch.setattr(
        IndexerLayer, "__call__", lambda *given: (selected.append(len(given[1])), select(*given))[1]
    )
    monkeypatch.setattr(RowSplit, "attend", lambda *given: (attended.add(len(given[2])), attend(*given))[1])
    answers = generate(folder, backend, start=ranks.start, sequence_parallel_rows=2, **settings_of(layout))
    assert (max(selected) < 61) == ("dcp" not in layout)
    assert bool(attended) == (backend == "reference" and "dcp" not in layout)
    assert_alike(answers, alone(folder, backend))


def test_rows_are_split_in_the_draft_layer(tmp_path, ranks):
    flags = {"attention_backend": "reference", "dtype": "float32"}
    folder, requests = write_with_draft(tmp_path / "drafting", damping=0.1), [(PROMPTS[2], 20, {})]
    one = Engine(folder, speculative("mtp", 3), **flags)
    group = Engine(
        folder, speculative("mtp", 3), ranks.start, sequence_parallel_rows=2, **flags, **settings_of("tp2")
    )
    assert group.generate(*requests)[0].tokens == one.generate(*requests)[0].tokens
    assert group.counts.accepted_tokens == one.counts.accepted_tokens > 0


def test_a_model_without_query_latents_is_split_by_rows(tmp_path, ranks):
    folder = write_relative(tmp_path, "DeepSeek-V2-Lite")
    answers = generate(folder, "reference", start=ranks.start, sequence_parallel_rows=2, **settings_of("tp2"))
    assert_alike(answers, generate(folder, "reference"))


def test_idle_ranks_are_not_padded_to_a_prefill(folder, ranks, monkeypatch):
    seen, run = set(), ReferenceExperts.__call__
    monkeypatch.setattr(
        ReferenceExperts, "__call__", lambda experts, x: (seen.add(len(x)), run(experts, x))[1]
    )
    driver = Driver(folder, start=ranks.start, attention_backend="reference", **settings_of("dp4 ep"))
    driver.generate(PROMPTS[2:], 1)
    assert max(seen) == len(PROMPTS[2]) + 3


def test_ranks_agree_on_the_rows_that_the_last_layer_leaves_out(folder, ranks):
    answers = generate(folder, "cpu", None, start=ranks.start, **settings_of("tp2 dcp2 dp2 pp2 ep"))
    assert_alike(answers, [Answer(each.tokens, each.logprobs[-4:]) for each in alone(folder, "cpu")])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_dcp_ranks_break_ties_as_one_rank_does(tmp_path, ranks, backend):
    """With a single index head, half of all scores are exactly zero."""
    folder = write_checkpoint(tmp_path, index_n_heads=1, num_hidden_layers=1)
    striped = generate(folder, backend, start=ranks.start, **settings_of("tp4 dcp4"))
    assert_alike(striped, generate(folder, backend))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_dcp_with_fp8_caches(tmp_path, ranks, backend):
    """Rounding differs with the order of sums, so only the first layer's caches can be exactly alike."""
    folder, flags = (
        write_checkpoint(tmp_path, num_hidden_layers=1),
        {"kv_cache_dtype": "fp8", "dtype": "auto"},
    )
    answers = [
        Driver(folder, attention_backend=backend, **flags, **layout).generate(PROMPTS[2:], 0)[0]
        for layout in ({}, {"start": ranks.start, **settings_of("tp2 dcp2")})
    ]
    assert answers[1].logprobs == pytest.approx(answers[0].logprobs, abs=0.06)


def test_a_pipeline_changes_no_bit(folder, ranks):
    flags = {"dtype": "bfloat16"}
    assert generate(folder, "cpu", start=ranks.start, **flags, **settings_of("pp4")) == alone(
        folder, "cpu", **flags
    )


def test_an_early_stage_waits_only_for_tokens_that_it_needs(folder, ranks):
    flags = {"attention_backend": "reference", "dtype": "float32"}
    Driver(folder, start=ranks.start, **flags, **settings_of("pp2"))
    prompts = [random_tokens(seed, 5) for seed in range(2)]
    for slot, prompt in enumerate(prompts):
        arrival = Arrival(slot=slot, request=Request(prompt=pack_ids(prompt), max_tokens=2), blocks=[slot])
        ranks.send(Batch(arrivals=[arrival], slots=[slot], counts=[5]))
    ranks.send(Batch(slots=[0], counts=[1]))
    unreported = [ranks.hear_step(), ranks.hear_step()]
    tokens = [ranks.report(reports).tokens[0] for reports in unreported] + [
        *ranks.hear_step()[0].result.tokens
    ]
    first, second = (answer.tokens[5:] for answer in Driver(folder, **flags).generate(prompts, 2))
    assert tokens == [first[0], second[0], first[1]]


@pytest.mark.parametrize(
    ("name", "layout"),
    [("Llama", "tp2 pp2"), ("Qwen2", "tp4"), ("Qwen3", "tp2 dp2"), ("DeepSeek-V2-Lite", "tp2 dcp2 dp2 ep")],
)
def test_relatives(tmp_path, ranks, name, layout):
    folder = write_relative(tmp_path, name)
    answers = generate(folder, "reference", start=ranks.start, **settings_of(layout))
    assert_alike(answers, generate(folder, "reference"))


@pytest.mark.parametrize(
    ("method", "layout", "shared_topk"),
    [
        ("mtp", "tp2 dcp2 ep", True),
        ("mtp", "dp2 pp2 ep", True),
        ("mtp", "tp2 dcp2 dp2", False),
        ("ngram", "tp2 dp2 pp2", True),
    ],
)
def test_speculation(tmp_path, ranks, method, layout, shared_topk):
    folder = write_with_draft(
        tmp_path, damping=0.1 if method == "mtp" else 0.01, index_share_for_mtp_iteration=shared_topk
    )
    requests = [(prompt, 8 + 12 * number, {}) for number, prompt in enumerate(PROMPTS)]
    flags = {"attention_backend": "reference", "dtype": "float32"}
    config = speculative(method, 3, **({"prompt_lookup_max": 1} if method == "ngram" else {}))
    one = Engine(folder, config, **flags)
    group = Engine(folder, config, ranks.start, **flags, **settings_of(layout))
    assert [each.tokens for each in group.generate(*requests)] == [
        each.tokens for each in one.generate(*requests)
    ]
    assert group.counts.accepted_tokens == one.counts.accepted_tokens > 0


@pytest.mark.parametrize(
    ("method", "layout", "shared_topk"),
    [
        ("mtp", "tp2 dcp2 dp2 ep", True),
        ("mtp", "dp2", False),
        ("mtp", "tp2 pp2", True),
        (None, "tp2 dp2", True),
    ],
)
def test_ranks_run_ahead_of_their_devices_in_padded_steps(
    tmp_path, monkeypatch, ranks, method, layout, shared_topk
):
    """Some ranks hear from their device at once and others never, yet all must plan alike."""
    folder = write_with_draft(tmp_path, damping=0.1, index_share_for_mtp_iteration=shared_topk)
    requests = [(prompt, 8 + 12 * number, {}) for number, prompt in enumerate(PROMPTS)]
    flags = {
        "attention_backend": "reference",
        "dtype": "float32",
        "max_num_batched_tokens": 16,
        "max_model_len": 256,
    }
    expected = Engine(folder, **flags).generate(*requests)
    run_late(monkeypatch)
    group = Engine(folder, method and speculative(method, 3), ranks.start, **flags, **settings_of(layout))
    for rank, runner in ranks.runners.items():
        runner.kernels.stream.polls = rank % 2 * 100
    group.workers[group.lane] = ranks.overlapped(group.queues[group.lane])
    assert [each.tokens for each in group.generate(*requests)] == [each.tokens for each in expected]
    assert bool(group.counts.accepted_tokens) == bool(method)


@pytest.mark.parametrize(("layout", "backend"), [("tp4 dcp2", "reference"), ("tp2 pp2 ep", "cpu")])
def test_slices_that_cut_through_fp8_blocks(tmp_path, ranks, layout, backend):
    folder = write_checkpoint(tmp_path / "plain", **AWKWARD)
    twin = quantise(folder, (32, 24))
    assert_alike(generate(twin, backend, start=ranks.start, **settings_of(layout)), generate(folder, backend))


@pytest.mark.parametrize(
    ("recipe", "layout", "backend"),
    [
        ("integers", "tp2 pp2", "reference"),
        ("modelopt", "tp2 dcp2 ep", "cpu"),
        ("nvfp4 and fp8", "dp2 ep", "cpu"),
    ],
)
def test_four_bit_weights_and_their_draft_layer(tmp_path, ranks, recipe, layout, backend):
    folder, twin = write_quantised(tmp_path, recipe)
    flags = {"speculative_config": SpeculativeConfig("mtp", 2), **settings_of(layout)}
    assert_alike(generate(folder, backend, start=ranks.start, **flags), generate(twin, backend))
