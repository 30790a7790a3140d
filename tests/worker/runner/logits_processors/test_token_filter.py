"""allowed_token_ids and bad_words, alone and with the other rules."""

import random

import pytest
import torch

from fourstroke.common.tokens import pack_ids
from tests.worker.runner.logits_processors.test_logits_processors import (
    END,
    OTHER_END,
    PROMPT,
    allowed,
    apply,
    lark,
    noise,
    request,
)


def filtered(allowed_ids=(), words=(), **sampling):
    return request(allowed_token_ids=pack_ids(allowed_ids), bad_words=map(pack_ids, words), **sampling)


def test_each_row_follows_the_definition_after_any_drafts_and_after_a_resume(processors, width):
    generator, alphabet, dead_ends = random.Random(0), [END, 5, 9, 40], 0
    for _ in range(300):
        listed = generator.sample(alphabet, generator.randint(2, 4))
        words = [
            generator.choices(alphabet, k=generator.randint(1, 4)) for _ in range(generator.randint(0, 6))
        ]
        output, drafts = (generator.choices(alphabet[1:], k=generator.randint(0, 4)) for _ in range(2))
        least, resumed = generator.randint(0, 8), generator.randint(0, len(output))
        processors.add(0, filtered(listed, words, min_tokens=least), output[:resumed])
        assert processors.advance(0, output[resumed:]) == ""

        expected = []
        for ahead in range(1 + len(drafts)):
            log = output + drafts[:ahead]
            left = {t for t in listed if all([*log, t][-len(word) :] != word for word in words)}
            if not (left := left - {END} if len(log) < least else left):
                break
            expected.append(left)
        logits = torch.zeros(1 + len(drafts), width)
        failures, refused = processors.apply(logits, {0: drafts})
        assert bool(failures) == (not expected)
        assert [
            set(row.isfinite().nonzero().flatten().tolist()) for row in logits[: len(expected)]
        ] == expected
        if expected:
            assert refused == ([len(expected)] if len(expected) <= len(drafts) else [])
            dead_ends += len(refused)
        assert logits.isfinite().any(dim=1).all()
    assert dead_ends > 5


def test_no_word_begins_in_the_prompt(processors, tokenizer, width):
    processors.add(0, filtered(words=[[PROMPT[-1], 7], [8]]), [])
    assert allowed(processors, width) == set(range(tokenizer.get_vocab_size())) - {8}


def test_a_bias_moves_an_allowed_token_and_admits_no_other(processors, width):
    processors.add(0, filtered([5, 6], logit_bias={5: 2, 7: 100}), [])
    logits = torch.zeros(1, width)
    assert apply(processors, logits, [0]) == {}
    assert logits[0, 5:8].tolist() == [2, 0, -torch.inf]


def test_a_grammar_and_a_filter_both_bind(processors, tokenizer, width):
    a, b, x = map(tokenizer.token_to_id, "abx")
    processors.add(0, filtered([a, b, x, END], [[a, b]], grammar=lark("/[abc]+/")), [])
    assert allowed(processors, width) == {a, b}
    processors.advance(0, [a])
    assert allowed(processors, width) == {a, END}


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ({"allowed_ids": [5], "words": [[5]]}, "allowed_token_ids and bad_words"),
        ({"allowed_ids": [END, OTHER_END], "min_tokens": 1}, "allowed_token_ids and min_tokens"),
        ({"allowed_ids": [5], "grammar": lark('"z"')}, "allowed_token_ids and the grammar"),
        ({"words": [[token] for token in range(1000)]}, "bad_words"),
    ],
)
def test_rules_that_leave_no_token_fail_their_request_alone(processors, width, rules, names):
    processors.add(0, filtered(**rules), [])
    processors.add(1, filtered([5]), [])
    logits = noise(3, width)
    assert apply(processors, logits, [0, 1, 2]) == {0: f"No token is left to sample under {names}."}
    assert logits.isfinite().sum(dim=1).tolist() == [width, 1, width]


def test_ids_that_only_pad_the_embedding_do_not_count_as_left(processors, width):
    processors.add(0, filtered([width - 1]), [])
    assert "allowed_token_ids" in apply(processors, noise(1, width), [0])[0]
