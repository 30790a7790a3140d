"""Each sampling field, through HTTP, against the distribution that transformers computes."""

from collections import Counter

import pytest
import torch

from tests.api.client import CHAT, COMPLETIONS, HI
from tests.support.checkpoints import random_tokens
from tests.support.oracle import TOLERANCE

PROMPT = random_tokens(1, 20)
TEXT_TOKENS = 272  # the ids after these only pad the embedding
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": 30}


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.75},
        {"logit_bias": dict.fromkeys(range(0, 256, 5), 1.5)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_greedy_output_follows_the_penalised_logits(toy, oracle, fields):
    output = toy.complete(**GREEDY, **fields)["token_ids"]
    assert output != toy.complete(**GREEDY)["token_ids"]
    rows = oracle.model(torch.tensor([PROMPT + output])).logits[0, len(PROMPT) - 1 :, :TEXT_TOKENS].tolist()
    for place, token in enumerate(output):
        logits, penalty = rows[place], fields.get("repetition_penalty", 1)
        for biased, bias in fields.get("logit_bias", {}).items():
            logits[biased] += bias
        for seen in {*PROMPT, *output[:place]}:
            logits[seen] *= 1 / penalty if logits[seen] > 0 else penalty
        for seen, count in Counter(output[:place]).items():
            logits[seen] -= fields.get("presence_penalty", 0) + fields.get("frequency_penalty", 0) * count
        assert logits[token] > max(logits) - TOLERANCE


@pytest.mark.parametrize("field", ["top_k", "top_p", "min_p"])
def test_a_filter_keeps_exactly_the_likeliest_tokens(toy, oracle, field):
    shares, tokens = oracle.logprobs(PROMPT)[-1, :TEXT_TOKENS].softmax(0).sort(descending=True)
    keeps_three = {
        "top_k": 3,
        "top_p": float(shares[:2].sum() + shares[2] / 2),
        "min_p": float(shares[2:4].mean() / shares[0]),
    }
    request = {"prompt": PROMPT, "max_tokens": 1, "n": 48, "seed": 0, "temperature": 1, "top_p": 1}
    choices = toy.ask(COMPLETIONS, return_token_ids=True, **request | {field: keeps_three[field]})["choices"]
    assert {choice["token_ids"][0] for choice in choices} == set(tokens[:3].tolist())


def test_a_seed_repeats_all_choices_and_no_seed_does_not(toy):
    def sample(**fields):
        request = GREEDY | {"temperature": 1, "n": 3, "max_tokens": 6}
        reply = toy.ask(COMPLETIONS, return_token_ids=True, **request, **fields)
        return [tuple(choice["token_ids"]) for choice in reply["choices"]]

    seeded = sample(seed=-(2**63))
    assert sample(seed=-(2**63)) == seeded
    assert len({*seeded, *sample(seed=1), *sample(), *sample()}) == 12


def test_choices_stream_side_by_side_and_count_their_prompt_once(toy):
    request = {
        "messages": HI,
        "n": 3,
        "seed": 5,
        "max_tokens": 6,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    whole = toy.ask(CHAT, **request)
    usage = whole["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(whole["prompt_token_ids"]), 18)
    streamed = [[], [], []]
    for chunk in toy.events(CHAT, **request):
        [choice] = chunk["choices"]
        streamed[choice["index"]] += choice.get("token_ids", [])
    assert streamed == [choice["token_ids"] for choice in whole["choices"]]


def test_later_choices_share_the_first_ones_prompt_blocks(agent):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = agent.events(COMPLETIONS, prompt=random_tokens(7, 70), n=3, stream_options=options)
    cached = {c["choices"][0]["index"]: c["usage"]["prompt_tokens_details"]["cached_tokens"] for c in chunks}
    assert cached[0] == 0
    assert min(cached[1], cached[2]) >= 64


def test_min_tokens_holds_off_end_tokens_and_stop_tokens(toy):
    [end], [letter] = toy.tokenize("<|user|>"), toy.tokenize("a")
    for token, fields, reason in ((end, {}, None), (letter, {"stop_token_ids": [letter]}, letter)):
        choice = toy.complete(prompt=PROMPT, logit_bias={token: 100}, min_tokens=4, **fields)
        assert (choice["token_ids"].index(token), len(choice["token_ids"])) == (4, 5)
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", reason)


def test_ids_without_text_are_never_sampled(toy):
    assert max(toy.complete(**GREEDY, logit_bias={TEXT_TOKENS: 100})["token_ids"]) < TEXT_TOKENS


def test_chat_logprobs_are_the_models_own_before_any_rule(toy, oracle):
    reply = toy.ask(
        CHAT,
        messages=HI,
        **{"max_tokens": 5, "ignore_eos": True, "temperature": 3, "seed": 0, "presence_penalty": 2},
        **{"logprobs": True, "top_logprobs": 3, "prompt_logprobs": 1},
        **{"return_token_ids": True, "return_tokens_as_token_ids": True},
    )
    prompt, [choice] = reply["prompt_token_ids"], reply["choices"]
    tokens, entries = prompt + choice["token_ids"], choice["logprobs"]["content"]
    expected = oracle.logprobs(tokens)
    oracle.assert_matches(tokens, [entry["logprob"] for entry in entries])
    for row, entry in zip(expected[len(prompt) - 1 : -1, :TEXT_TOKENS], entries, strict=True):
        best = row.topk(3)
        assert [top["token"] for top in entry["top_logprobs"]] == [f"token_id:{t}" for t in best.indices]
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(best.values, abs=TOLERANCE)

    assert reply["prompt_logprobs"][0] is None
    for token, row, scored in zip(
        prompt[1:], expected[: len(prompt) - 1], reply["prompt_logprobs"][1:], strict=True
    ):
        assert scored.keys() == {str(token), str(int(row[:TEXT_TOKENS].argmax()))}
        assert scored[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=TOLERANCE)
        assert scored[str(token)]["rank"] == int((row > row[token]).sum()) + 1
