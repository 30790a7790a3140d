"""Drafts follow their formulas, are accepted when right, and never change the output."""

import random
from array import array

import pytest
import torch

from fourstroke.common.errors import StartupError
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, Sampling
from fourstroke.worker.config.speculative import SpeculativeConfig, read_speculative_config
from fourstroke.worker.runner.spec_decode.ngram import look_up
from fourstroke.worker.runner.step_plan import REQUEST_SLOT
from tests.scheduler.paper import output_of
from tests.support.checkpoints import random_tokens, read_tensors, write_checkpoint, write_tensors
from tests.support.late import run_late
from tests.support.oracle import Oracle
from tests.worker.runner.spec_decode.drafting import DRAFT, Engine, speculative, write_with_draft
from tests.worker.runner.spec_decode.formulas import PlainDraft


def main_model(folder, copy):
    """transformers' view of the checkpoint, which has no draft layer."""
    write_checkpoint(copy)
    (copy / "config.json").write_bytes((folder / "config.json").read_bytes())
    write_tensors(
        copy, {name: value for name, value in read_tensors(folder).items() if not name.startswith(DRAFT)}
    )
    return Oracle(copy)


@pytest.mark.parametrize("shared", [True, False], ids=["shared top-k", "own top-k"])
@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_the_draft_layer_follows_its_formulas(tmp_path, monkeypatch, backend, shared):
    folder = write_with_draft(tmp_path / "whole", index_share_for_mtp_iteration=shared)
    engine = Engine(folder, speculative("mtp", 3), attention_backend=backend, dtype="float32")
    drafter, drawn, seen = engine.runner.drafter, [], {}
    draw, execute = drafter.draw, engine.runner.execute

    def spy(shape):
        draw(shape)
        slots = engine.runner.on_device.inputs[REQUEST_SLOT, : shape.rows].tolist()
        states, tokens = drafter.states.value.clone(), drafter.tokens.value.tolist()
        drawn.extend((slot, states[row], tokens[row]) for row, slot in enumerate(slots))

    def execute_and_note(batch):
        result = execute(batch)
        for slot, state, token in drawn:
            request = engine.runner.input_batch.requests[slot]
            drafts = seen.setdefault(tuple(request.tokens), [])
            if (
                slot in result.slots and len(request.tokens) + len(drafts) <= request.limit
            ):  # else it has no room
                drafts.append((state, token))
        drawn.clear()
        return result

    monkeypatch.setattr(drafter, "draw", spy)
    monkeypatch.setattr(engine.runner, "execute", execute_and_note)
    long = random_tokens(1, 70)
    engine.generate((long, 5, {}), (random_tokens(2, 30), 6, {}), (random_tokens(3, 3), 5, {}))
    [_, hit] = engine.generate(
        (long[:48] + random_tokens(4, 9), 5, {}), (long[:49] + random_tokens(5, 4), 5, {})
    )
    assert hit.cached_tokens == 48

    oracle, plain = main_model(folder, tmp_path / "main"), PlainDraft(folder)
    assert sum(len(drafts) == 3 for drafts in seen.values()) >= 5
    for tokens, drafts in ((tokens, drafts) for tokens, drafts in seen.items() if drafts):
        final_states = oracle.model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        expected = plain.states(final_states, tokens, [token for _, token in drafts])
        torch.testing.assert_close(
            torch.stack([state for state, _ in drafts]).double().cpu(), expected, atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("shared", [True, False], ids=["shared top-k", "own top-k"])
def test_right_drafts_are_all_accepted_also_when_sampling(tmp_path, shared):
    folder = write_with_draft(tmp_path, damping=0, index_share_for_mtp_iteration=shared)
    engine = Engine(folder, speculative("mtp", 5), dtype="float32")
    sampled = {"sampling": Sampling(temperature=1, top_p=0.9, seed=7)}
    engine.generate((random_tokens(1, 40), 61, {}), (random_tokens(2, 5), 61, sampled))
    assert (engine.counts.drafts, engine.counts.draft_tokens, engine.counts.accepted_tokens) == (20, 100, 100)


def mixed_requests():
    stem, loop = random_tokens(1, 50), random_tokens(2, 7) * 6
    scored = {"logprobs": 2, "prompt_logprobs": 1}
    penalised = Sampling(temperature=1, seed=2, frequency_penalty=0.3, repetition_penalty=1.1, min_tokens=20)
    grammar = Sampling(temperature=0.5, seed=3, grammar="start: /(abc|[d-f]{2}){30}/")
    return [
        (stem, 90, scored),
        (stem + loop, 70, {"sampling": Sampling(temperature=0.7, top_k=5, seed=1), "logprobs": 0}),
        (loop, 80, {"sampling": penalised, "end_tokens": range(0, 256, 9)}),
        (stem[:33], 120, {"sampling": grammar, "end_tokens": [256], "logprobs": 1}),
        (stem[:32], 0, scored),
        (stem[:20], 1, {}),
        (loop, 100, {"end_tokens": range(3, 256, 25)}),
    ]


@pytest.mark.parametrize(
    ("speculation", "shared"),
    [(speculative("mtp"), True), (speculative("mtp"), False), (speculative("ngram"), True)],
)
@pytest.mark.parametrize("late", [False, True], ids=["host", "ahead of the device"])
def test_the_output_is_bit_identical_with_and_without_drafts(
    tmp_path, monkeypatch, speculation, shared, late
):
    folder = write_with_draft(tmp_path, damping=0.07, index_share_for_mtp_iteration=shared)
    plain = Engine(folder).generate(*mixed_requests())
    assert sum(sequence.finish == FINISH_END_TOKEN for sequence in plain) >= 2
    if late:
        run_late(monkeypatch)
    engine = Engine(folder, speculation, num_gpu_blocks_override=16).overlapped()
    cold, warm = engine.generate(*mixed_requests()), engine.generate(*mixed_requests()[::-1])[::-1]
    for expected, *others in zip(plain, cold, warm, strict=True):
        for other in others:
            assert (other.tokens, other.finish) == (expected.tokens, expected.finish)
            assert (other.scores, other.prompt_scores) == (expected.scores, expected.prompt_scores)
    assert 0.2 < engine.counts.accepted_tokens / engine.counts.draft_tokens < 0.95
    assert engine.lane.events.preemptions and any(sequence.cached_tokens for sequence in warm)


@pytest.mark.parametrize("late", [False, True], ids=["host", "ahead of the device"])
@pytest.mark.parametrize("method", [None, "mtp", "ngram"])
def test_the_number_of_drafts_may_change_in_every_step(tmp_path, monkeypatch, method, late):
    folder = write_with_draft(tmp_path, damping=0.07)
    expected = Engine(folder).generate(*mixed_requests())
    if late:
        run_late(monkeypatch)
    engine, generator = Engine(folder, method and speculative(method)).overlapped(), random.Random(0)
    step, proposed = engine.runner.step, set()

    def step_with_any_number(each):
        each.batch.draft_tokens = generator.randint(0, 4)
        step(each)
        proposed.update(request.proposed for request in engine.runner.input_batch.requests.values())

    monkeypatch.setattr(engine.runner, "step", step_with_any_number)
    actual = engine.generate(*mixed_requests())
    assert [(each.tokens, each.scores) for each in actual] == [
        (each.tokens, each.scores) for each in expected
    ]
    assert proposed == set(range(5 if method else 1))
    assert bool(engine.counts.accepted_tokens) == bool(method)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_replayed_steps_verify_drafts(tmp_path, monkeypatch, method):
    from fourstroke.worker.kernels.triton import operators
    from tests.worker.kernels.triton.stand_ins import LateDevice

    monkeypatch.setattr(operators, "Device", LateDevice)  # on a GPU, the real device is used
    folder = write_with_draft(tmp_path, damping=0.15)
    requests = [(random_tokens(1, 29), 14, {"logprobs": 0}), (random_tokens(2, 4) * 3, 9, {})]
    speculation = speculative(method, 2, **({"prompt_lookup_min": 1} if method == "ngram" else {}))
    engine = Engine(folder, speculation, attention_backend="triton", dtype="float32").overlapped()
    expected = Engine(folder, dtype="float32").generate(*requests)
    assert [each.tokens for each in engine.generate(*requests)] == [each.tokens for each in expected]
    assert engine.counts.draft_tokens and all(phase.graphs for phase in engine.runner.graphs.phases)


def test_the_sampled_distribution_is_the_model_s(tmp_path):
    """Counts how often the likeliest token, the second and so on were drawn, against transformers' odds."""
    folder = write_with_draft(tmp_path / "whole", damping=0.3)
    engine, oracle = (
        Engine(folder, speculative("mtp"), dtype="float32"),
        main_model(folder, tmp_path / "main"),
    )
    requests = [
        ([seed], 120, {"sampling": Sampling(temperature=2, top_k=5, seed=seed)}) for seed in range(32)
    ]
    observed, expected = torch.zeros(5), torch.zeros(5)
    for sequence in engine.generate(*requests):
        best = oracle.logprobs(sequence.tokens)[:-1, : engine.runner.on_device.text_tokens].topk(5)
        observed += (best.indices == torch.tensor(output_of(sequence))[:, None]).sum(dim=0)
        expected += (best.values / 2).softmax(dim=1).sum(dim=0)
    assert 0.1 < engine.counts.accepted_tokens / engine.counts.draft_tokens < 0.9
    assert ((observed - expected).square() / expected).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


def test_mtp_needs_a_draft_layer(tmp_path):
    with pytest.raises(StartupError, match="no draft layer"):
        Engine(write_checkpoint(tmp_path / "none"), speculative("mtp"))
    with pytest.raises(StartupError, match=r"lacks tensors: model\.layers\.4\."):
        Engine(write_checkpoint(tmp_path / "promised", num_nextn_predict_layers=1), speculative("mtp"))


@pytest.mark.parametrize(
    ("log", "drafts"),
    [
        ("abcdefghijk-abcdef", "ghij"),
        ("abcdefghijk-abc", "d"),  # a short match risks little
        ("abcdefghijk-bc", ""),
        ("xabcd1-abcd2-xabcd", "1-a"),  # the longest match, not the latest
        ("abcd1-abcd2+abcd", "2+"),
        ("abababababab", "abab"),
        ("a", ""),
    ],
)
def test_lookup(log, drafts):
    assert bytes(look_up(array("i", list(log.encode())), 4, SpeculativeConfig("ngram", 4))).decode() == drafts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "expected JSON"),
        ('{"method": "eagle"}', "mtp or ngram"),
        ('{"method": "mtp", "num_speculative_tokens": 0}', "from 1 to 16"),
        ('{"method": "mtp", "model": "x"}', "no model with the method mtp"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}', "prompt_lookup_min"),
    ],
)
def test_a_bad_config_is_refused_by_name(text, words):
    with pytest.raises(ValueError, match=words):
        read_speculative_config(text)


def test_drafts_that_change_with_the_batch_size_leave_the_tokens_alone(tmp_path):
    folder = write_with_draft(tmp_path, damping=0)
    requests = [(random_tokens(seed, 9), 10 + 20 * seed, {}) for seed in range(3)]
    ranges = [[1, 1, 4], [2, 2, 1], [3, 8, 0]]
    engine = Engine(folder, speculative("mtp", 4, num_speculative_tokens_per_batch_size=ranges))
    outputs = [output_of(each) for each in engine.generate(*requests)]
    assert outputs == [output_of(each) for each in Engine(folder).generate(*requests)]
    assert {(1, 1, 1), (2, 2), (5,)} <= {tuple(batch.counts) for batch in engine.batches}
    first, *later = engine.counts.accepted_tokens_per_pos
    assert first == engine.counts.drafts > max(later) and first + sum(later) == engine.counts.accepted_tokens
    assert engine.counts.draft_tokens_per_pos == engine.counts.accepted_tokens_per_pos
