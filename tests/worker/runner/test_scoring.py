"""--logprobs-mode and logprob_token_ids."""

import numpy as np
import pytest
import torch

from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Sampling
from fourstroke.worker.device.stream import Stream
from fourstroke.worker.kernels.reference.sampling import truncate
from fourstroke.worker.runner.sampling_limits import apply_sampling_limits
from fourstroke.worker.runner.scoring import LOWEST
from tests.scheduler.paper import output_of
from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.oracle import TOLERANCE, Oracle
from tests.worker.runner.spec_decode.drafting import Engine

TEXT_TOKENS = 272
PROMPT = random_tokens(1, 12)
LIMITS = [
    {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for temperature in (0.5, 2)
    for top_k in (0, 1, 7, 999)
    for top_p in (0, 0.3, 0.9)
    for min_p in (0, 0.2)
]


@pytest.mark.parametrize("budget", [1, 1 << 30], ids=["row by row", "at once"])
def test_the_limits_keep_what_the_sampler_draws_from(budget):
    # Rounding makes ties, which stand or fall together.
    logits = (torch.randn(len(LIMITS), 90, generator=torch.Generator().manual_seed(0)) * 4).round() / 2
    logits[:, ::7] = -torch.inf
    limited, rules = logits.clone(), [Sampling(**limits) for limits in LIMITS]
    apply_sampling_limits(limited, rules, logits.argmax(dim=1), Stream(), budget)
    for row, own, rule in zip(logits, limited, rules, strict=True):
        weights = ((row - row.max()) / rule.temperature).exp()
        kept = truncate(weights, rule.min_p, rule.top_k, rule.top_p) > 0
        assert torch.equal(own, (row / rule.temperature).masked_fill(~kept, -torch.inf))


def test_a_drawn_token_is_never_impossible():
    logits = torch.tensor([[3.0, 2, 1]])
    apply_sampling_limits(logits, [Sampling(temperature=1, top_p=0.1)], torch.tensor([1]), Stream(), 1)
    assert logits.tolist() == [[3, 2, -torch.inf]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


def assert_near(found, expected, temperature=1):
    np.testing.assert_allclose(found, expected.clamp(min=LOWEST), atol=TOLERANCE / temperature)


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_each_mode_against_transformers(folder, oracle, mode):
    rules = {"logit_bias": {9: 2}, "bad_words": [pack_ids([4])], "top_k": 3}
    named = [9, 4, 200, TEXT_TOKENS + 1]
    sequences = Engine(folder, dtype="float32", attention_backend="reference", logprobs_mode=mode).generate(
        (PROMPT, 6, {"sampling": Sampling(temperature=0.5, **rules), "logprobs": 2, "prompt_logprobs": 0}),
        (
            PROMPT,
            6,
            {"sampling": Sampling(temperature=2, **rules), "logprobs": 2, "logprob_token_ids": named},
        ),
        (PROMPT, 6, {"sampling": Sampling(**rules), "logprobs": 0, "logprob_token_ids": named[::-1]}),
    )

    def normalised(logits):
        return logits.log_softmax(-1) if mode.endswith("logprobs") else logits

    for sequence in sequences:
        request, output = sequence.request, output_of(sequence)
        raw = oracle.model(torch.tensor([PROMPT + output])).logits[0].detach()
        logits, temperature = raw[len(PROMPT) - 1 : -1].clone(), request.sampling.temperature
        if mode.startswith("processed"):
            logits[:, 9] += 2
            logits[:, 4] = logits[:, TEXT_TOKENS:] = -torch.inf
            if temperature:
                logits = (logits / temperature).masked_fill(
                    logits < logits.topk(3).values[:, -1:], -torch.inf
                )
        for token, score, row in zip(output, sequence.scores, normalised(logits), strict=True):
            assert_near(score.logprob, row[token], temperature or 1)
            assert_near(score.top_logprobs, row[score.top_tokens[:]], temperature or 1)
            if request.logprob_token_ids:
                assert score.top_tokens == list(dict.fromkeys([token, *request.logprob_token_ids]))
            else:
                assert_near(score.top_logprobs, row[:TEXT_TOKENS].topk(2).values, temperature)
    prompt_scores = [score.logprob for score in sequences[0].prompt_scores]
    assert_near(prompt_scores, normalised(raw)[range(len(PROMPT) - 1), PROMPT[1:]])
