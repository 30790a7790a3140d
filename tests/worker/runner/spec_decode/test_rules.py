"""Budgets, token filters and processed scores give the same output under drafts and preemption."""

import pytest

from fourstroke.common.tokens import pack_ids
from fourstroke.gateway.inputs.constraints import build_grammar
from fourstroke.v1.detok_pb2 import THINKING_OPEN
from fourstroke.v1.request_pb2 import Sampling, ThinkingBudget
from tests.scheduler.paper import output_of
from tests.support.chat_files import write_chat_files
from tests.support.checkpoints import random_tokens
from tests.support.late import run_late
from tests.worker.runner.spec_decode.drafting import Engine, speculative, write_with_draft

BUDGETS = (0, 7, 30, 41)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_draft(tmp_path_factory.mktemp("model"), damping=0.07)


@pytest.fixture(scope="module")
def marks(folder):
    token = write_chat_files(folder).token_to_id
    return [token("</think>")], [token(letter) for letter in "</think>"]


def run(engine, marks):
    """The sequences with budgets come first, for each mark with a grammar and without."""
    grammar = build_grammar(structured_outputs={"regex": "[a-f]{90}"}, thinking=THINKING_OPEN)
    rules = []
    for number, tokens in enumerate(BUDGETS):
        budget = ThinkingBudget(tokens=tokens, open=True, closing=marks[number // 2])
        rules.append(
            Sampling(thinking_budget=budget, grammar=grammar * (number % 2), logit_bias={marks[0][0]: -100})
        )
    few = {"allowed_token_ids": pack_ids([3, 4, 5]), "temperature": 9}
    rules.append(Sampling(**few, bad_words=map(pack_ids, [[3, 3], [4, 5, 4]]), top_p=0.9, min_p=0.05))
    rules.append(Sampling(**few, bad_words=[pack_ids([3, 4, last]) for last in (3, 4, 5)]))
    sequences = [
        engine.submit(
            f"r{n}", random_tokens(n, 7) * 5, 70, sampling=each, logprobs=2, logprob_token_ids=[3] * (n % 2)
        )
        for n, each in enumerate(rules)
    ]
    engine.run()
    return sequences


@pytest.fixture(scope="module")
def plain(folder, marks):
    return run(Engine(folder, logprobs_mode="processed_logprobs"), marks)


def test_the_rules_bind(plain, marks):
    for number, (tokens, sequence) in enumerate(zip(BUDGETS, plain, strict=False)):
        output, mark = output_of(sequence), marks[number // 2]
        start = pack_ids(output).index(pack_ids(mark)) // 4
        assert tokens <= start <= tokens + 3 * (number % 2) and len(output) == 70
        assert {score.logprob for score in sequence.scores[start : start + len(mark)]} == {0}
    free, cornered = map(output_of, plain[-2:])
    assert set(free) == {3, 4, 5} and pack_ids([3, 3]) not in pack_ids(free)
    assert cornered[-2:] == [3, 4] and "allowed_token_ids and bad_words" in plain[-1].error


@pytest.mark.parametrize("method", ["mtp", "ngram"])
@pytest.mark.parametrize("late", [False, True], ids=["host", "ahead of the device"])
def test_drafts_and_preemption_change_nothing(folder, marks, plain, monkeypatch, method, late):
    if late:
        run_late(monkeypatch)
    engine = Engine(
        folder, speculative(method), num_gpu_blocks_override=14, logprobs_mode="processed_logprobs"
    )
    for expected, found in zip(plain, run(engine.overlapped(), marks), strict=True):
        assert (found.tokens, found.scores, found.error) == (expected.tokens, expected.scores, expected.error)
    assert engine.counts.accepted_tokens and engine.lane.events.preemptions
