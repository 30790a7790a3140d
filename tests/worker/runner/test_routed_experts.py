"""The experts that a runner returns under the real scheduling core, against transformers' routers."""

import base64
import io
from functools import cache

import numpy as np
import pytest

from fourstroke.common.errors import StartupError
from fourstroke.gateway.api.routed_experts import encode_routed_experts
from fourstroke.v1.request_pb2 import Sampling
from fourstroke.worker.config import probe
from fourstroke.worker.model import moe_dispatch
from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.late import run_late
from tests.support.oracle import Oracle
from tests.worker.distributed.checkpoints import AWKWARD, without_draft
from tests.worker.distributed.conftest import ranks  # noqa: F401
from tests.worker.distributed.ranks import settings_of
from tests.worker.runner.spec_decode.drafting import Engine, speculative, write_with_draft

FLAGS = {"enable_return_routed_experts": True, "dtype": "float32"}
slow = pytest.mark.slow
oracle = cache(Oracle)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **AWKWARD)


def asking(prompt, count, start=0, seed=0):
    return prompt, count, {"routed_experts_start": start, "sampling": Sampling(temperature=1, seed=seed)}


def check(folder, sequences):
    for sequence in sequences:
        positions = range(sequence.request.routed_experts_start, len(sequence.tokens) - 1)
        ids = np.load(io.BytesIO(base64.b64decode(encode_routed_experts(sequence.routed_experts, positions))))
        expected = oracle(folder).routed_experts(sequence.tokens)[positions.start : -1]
        np.testing.assert_array_equal(np.sort(ids), expected)
        assert sum(each.positions for each in sequence.routed_experts) == len(positions), "Sent twice."


@pytest.mark.parametrize("backend", [pytest.param("reference", marks=slow), "cpu"])
def test_with_chunks_prefix_hits_and_preemption(folder, backend):
    engine = Engine(folder, attention_backend=backend, num_gpu_blocks_override=12, **FLAGS)
    prompt = random_tokens(0, 64)
    [cold] = engine.generate(asking(prompt, 3))
    warm = engine.generate(
        asking(prompt, 4, seed=1),  # it goes on in a copy of a block
        asking(prompt[:40] + random_tokens(1, 9), 2, start=21),
        asking(prompt, 1, start=64),
        asking(prompt[:50], 0),
    )
    assert [each.cached_tokens for each in warm] == [63, 32, 63, 48]
    crowded = engine.generate(*(asking(random_tokens(seed, 10), 60) for seed in range(2, 6)))
    assert any(each.preemptions for each in crowded)
    check(folder, [cold, *warm, *crowded])


@pytest.mark.parametrize("late", [False, True], ids=["in step", "running ahead"])
@pytest.mark.parametrize("method", ["mtp", pytest.param("ngram", marks=slow)])
def test_rejected_drafts_leave_no_trace(tmp_path, monkeypatch, method, late):
    if late:
        run_late(monkeypatch)
    folder = write_with_draft(tmp_path / "model", damping=0.2)
    engine = Engine(folder, speculative(method, 3), attention_backend="reference", **FLAGS).overlapped()
    requests = [(random_tokens(seed, 9) * 3, 40, {"routed_experts_start": 0}) for seed in range(3)]
    first = engine.generate(*requests)
    assert 0 < engine.counts.accepted_tokens < engine.counts.draft_tokens
    [continued] = engine.generate(asking(list(first[0].tokens), 2))
    assert continued.cached_tokens == 64
    check(without_draft(folder), [*first, continued])


@pytest.mark.parametrize(
    "layout",
    [
        "tp2 dcp2 dp2 pp2 ep",
        *(pytest.param(each, marks=slow) for each in ("tp4", "pp4", "dp2", "dp4 ep", "tp4 dcp4 ep")),
    ],
)
def test_in_every_layout(folder, ranks, monkeypatch, layout):  # noqa: F811
    monkeypatch.setattr(moe_dispatch, "MOST_ROWS", 40)  # so that the experts are called several times
    flags = FLAGS | settings_of(layout) | {"sequence_parallel_rows": 24}  # some steps are split by rows
    engine = Engine(folder, start=ranks.start, attention_backend="cpu", **flags)
    lengths = [3, 70, 21, 40]
    check(folder, engine.generate(*(asking(random_tokens(n, n), 4) for n in lengths)))


@slow
@pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")
def test_on_the_triton_kernels(tmp_path):
    """The prefill's rows are sorted by expert, and the decodes' are not."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=3)
    engine = Engine(folder, attention_backend="triton", max_num_seqs=2, **FLAGS)
    check(folder, engine.generate(asking(random_tokens(0, 17), 3), asking(random_tokens(1, 2), 3)))


def test_more_than_256_experts_take_two_bytes(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=2, n_routed_experts=384, moe_intermediate_size=2)
    sequences = Engine(folder, attention_backend="reference", **FLAGS).generate(
        asking(random_tokens(0, 20), 2)
    )
    assert oracle(folder).routed_experts(sequences[0].tokens).max() > 255
    check(folder, sequences)


def test_a_model_without_experts_is_refused(tmp_path):
    with pytest.raises(StartupError, match="--enable-return-routed-experts needs routed experts"):
        Engine(write_checkpoint(tmp_path, num_hidden_layers=1), **FLAGS)
