import math
import random
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.worker.runner.logits_processors import LogitsProcessors, grammars, matcher
from tests.detok import vocabularies

END, OTHER_END = 0, 1
PROMPT = [5, 9, 9, 40]
PENALTIES = {
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": -0.7,
    "logit_bias": {9: -3.0, 12: 2.5, 200: 100.0},
}


def request(end_tokens=(END, OTHER_END), name="", **sampling):
    return Request(id=name, prompt=pack_ids(PROMPT), end_tokens=end_tokens, sampling=Sampling(**sampling))


def lark(body):
    return '%llguidance {"no_forcing": true}\nstart: ' + body


def noise(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)) * 3


def apply(processors, logits, slots):
    """With no drafts. Returns the failures."""
    return processors.apply(logits, dict.fromkeys(slots, ())).failures


def allowed(processors, width, slot=0):
    logits = torch.zeros(1, width)
    assert apply(processors, logits, [slot]) == {}
    return set(logits[0].isfinite().nonzero().flatten().tolist())


def write(processors, tokenizer, text, slot=0):
    for token in tokenizer.encode(text).ids:
        assert processors.advance(slot, [token]) == ""


def test_penalties_follow_vllms_formulas_at_every_step(processors, width):
    processors.add(3, request(**PENALTIES), [])
    output = []
    for token in [12, 7, 9, 7, 7, 300, 2]:
        expected = noise(1, width)[0].tolist()
        for biased, bias in PENALTIES["logit_bias"].items():
            expected[biased] += bias
        for seen in {*PROMPT, *output}:
            expected[seen] *= 1 / 1.3 if expected[seen] > 0 else 1.3
        for seen, count in Counter(output).items():
            expected[seen] -= 0.4 * count - 0.7
        logits = noise(1, width)
        assert apply(processors, logits, [3]) == {}
        torch.testing.assert_close(logits[0], torch.tensor(expected))
        processors.advance(3, [token])
        output.append(token)


def test_a_rows_bits_survive_batching_and_resumption(processors, tokenizer, width):
    output = tokenizer.encode("the cat the").ids
    ruled = request(grammar=lark("/[a-z ]+/"), min_tokens=len(output) + 1, **PENALTIES)
    processors.add(0, ruled, [])
    write(processors, tokenizer, "the cat the")
    alone = noise(1, width)
    apply(processors, alone, [0])

    processors.add(1, request(frequency_penalty=2, min_tokens=9), [4, 4])
    processors.add(2, ruled, output)
    processors.add(3, request(grammar=lark('"x"')), [])
    processors.add(4, request(), [])
    batch = noise(1, width + 3).repeat(4, 1)[:, :width]  # not contiguous
    batch[:] = noise(1, width)
    assert apply(processors, batch, [3, 1, 2, 4]) == {}
    assert torch.equal(batch[2], alone[0])
    assert torch.equal(batch[3], noise(1, width)[0])


@pytest.mark.parametrize("penalty", [1e-44, 3e38])
def test_extreme_penalties_leave_logits_finite_and_masked_ones_masked(processors, width, penalty):
    processors.add(0, request(repetition_penalty=penalty, logit_bias={6: 100}), [])
    logits = torch.zeros(1, width)
    logits[0, [5, 9, 40, 6]] = torch.tensor([20, -20, -torch.inf, -torch.inf])
    apply(processors, logits, [0])
    assert (~logits[0].isfinite()).nonzero().flatten().tolist() == [6, 40]


def test_min_tokens_bars_every_end_token_until_it_is_met(processors, width):
    processors.add(0, request(end_tokens=[END, 77], min_tokens=3, logit_bias={END: 100}), [8])
    for _ in range(2):
        assert allowed(processors, width) == set(range(width)) - {END, 77}
        processors.advance(0, [8])
    assert allowed(processors, width) == set(range(width))


def test_a_slot_forgets_its_last_request(processors, width):
    for vacate in (lambda: processors.remove(0), lambda: processors.add(0, request(), [])):
        processors.add(0, request(min_tokens=5), [])
        vacate()
        assert allowed(processors, width) == set(range(width))


def test_free_text_allows_no_special_or_textless_token_but_the_requests_ends(processors, tokenizer, width):
    processors.add(0, request(end_tokens=[END], grammar=lark("/(?s:.*)/")), [])
    tokens = allowed(processors, width)
    assert {END, tokenizer.token_to_id("<think>")} <= tokens
    assert OTHER_END not in tokens
    assert max(tokens) < tokenizer.get_vocab_size()


@pytest.mark.parametrize(
    ("end_tokens", "min_tokens", "text", "expected"),
    [
        ((END, OTHER_END), 0, "", {"x"}),
        ((END, OTHER_END), 0, "x", {"z", "<|end|>", "<|user|>"}),
        ((END,), 5, "x", {"z"}),
        ((END,), 5, "xz", {"<|end|>"}),  # a finished text outranks min_tokens
        ((), 0, "x", {"z"}),
        ((), 0, "xz<|end|><|user|>", {"<|end|>", "<|user|>"}),  # ignore_eos
    ],
)
def test_the_turn_may_end_when_the_text_is_complete(
    processors, tokenizer, width, end_tokens, min_tokens, text, expected
):
    processors.add(0, request(end_tokens, grammar=lark('"x" "z"?'), min_tokens=min_tokens), [])
    write(processors, tokenizer, text)
    assert {tokenizer.id_to_token(token) for token in allowed(processors, width)} == expected


def test_a_grammar_that_forces_text_works_too(processors, tokenizer, width):
    processors.add(0, request(grammar='start: "<think>"'), [])
    assert allowed(processors, width) == {tokenizer.token_to_id("<think>")}


@pytest.mark.parametrize(
    ("broken", "output", "cause"),
    [
        (request(grammar="start: missing"), [], "missing"),
        (request(grammar=lark('"x"')), [40, 41], "token 40"),
        (request(logit_bias={10**6: 1}), [], "outside the vocabulary"),
        (request(presence_penalty=float("nan")), [], "finite"),
        (request(range(10_000), min_tokens=1), [], "min_tokens"),
    ],
)
def test_a_broken_request_is_reported_and_its_neighbour_untouched(processors, width, broken, output, cause):
    processors.add(0, request(grammar=lark("/[a-z]+/"), **PENALTIES), [])
    alone = noise(1, width)
    apply(processors, alone, [0])
    processors.add(1, broken, output)
    batch = noise(1, width).repeat(2, 1)
    errors = apply(processors, batch, [1, 0])
    assert list(errors) == [1]
    assert cause in errors[1]
    assert batch[0].isfinite().all()
    assert torch.equal(batch[1], alone[0])


def test_a_token_outside_the_grammar_fails_only_its_request(processors, tokenizer):
    for slot in (0, 1):
        processors.add(slot, request(grammar=lark('"xx"')), [])
    errors = [processors.advance(slot, [token]) for slot, token in enumerate(tokenizer.encode("xy").ids)]
    assert list(map(bool, errors)) == [False, True]


def test_a_dead_end_is_reported_instead_of_masking_everything(tmp_path):
    tokenizer = vocabularies.word_level()
    width = tokenizer.get_vocab_size()
    processors = LogitsProcessors(vocabularies.save(tokenizer, tmp_path), width, torch.device("cpu"))
    processors.add(0, request(grammar=lark('" cat" " dog"')), [tokenizer.token_to_id("cat")])
    logits = torch.zeros(1, width)
    assert "grammar" in apply(processors, logits, [0])[0]
    assert logits.isfinite().all()


def test_prepare_names_the_mistake_without_dumping_the_grammar(processors):
    with pytest.raises(ValueError, match="missing") as caught:
        processors.prepare("start: missing\n" + "\n" * 5 + 'other: "private"')
    assert "private" not in str(caught.value)


def test_a_prepared_grammar_is_not_compiled_again_and_a_calls_choices_are_independent(
    processors, tokenizer, width, monkeypatch
):
    processors.prepare(lark('"xz"'))
    monkeypatch.setattr(grammars, "LLMatcher", None)
    for slot in (0, 1):
        processors.add(slot, request(name=f"chatcmpl-a-{slot}", grammar=lark('"xz"')), [])
    write(processors, tokenizer, "x", slot=0)
    assert [allowed(processors, width, slot) for slot in (0, 1)] == [{tokenizer.token_to_id(c)} for c in "zx"]


@pytest.fixture
def lexers(monkeypatch):
    """The grammar of each lexer that is made. Copies of a matcher share theirs."""
    made = []

    def construct(tokenizer, grammar, original=grammars.LLMatcher, **options):
        made.append(grammar)
        return original(tokenizer, grammar, **options)

    monkeypatch.setattr(grammars, "LLMatcher", construct)
    return made


def test_two_calls_never_share_a_lexer(processors, lexers):
    for slot, name in enumerate(["cmpl-a-0", "cmpl-a-1", "cmpl-b-1", "cmpl-c-0"]):
        processors.add(slot, request(name=name, grammar=lark('"x"')), [])
    assert len(lexers) == 3


def test_a_failure_does_not_reach_the_next_call_with_that_grammar(processors, tokenizer, width, monkeypatch):
    monkeypatch.setattr(grammars, "_limits", partial(grammars._limits, step_lexer_fuel=2000))
    grammar = lark(r'"ok"? | "!" /(.{1,50} ?){1,100}/')
    processors.prepare(grammar)
    processors.add(0, request(name="a-0", grammar=grammar), tokenizer.encode("!" + "a " * 40).ids)
    assert "lexer error" in apply(processors, torch.zeros(1, width), [0])[0]
    for name in ("a-1", "b-0"):
        processors.add(1, request(name=name, grammar=grammar), [])
        write(processors, tokenizer, "ok", slot=1)
        assert allowed(processors, width, 1) == {END, OTHER_END}


def test_grammars_that_no_request_came_for_are_dropped(processors, lexers, monkeypatch):
    monkeypatch.setattr(grammars, "MOST_PREPARED", 2)
    for letter in "abc":
        processors.prepare(lark(f'"{letter}"'))
    for letter in "cba":
        processors.add(0, request(grammar=lark(f'"{letter}"')), [])
    assert lexers == [lark(f'"{letter}"') for letter in "abca"]


def test_a_lexer_that_has_grown_is_replaced_and_no_mask_changes(
    processors, tokenizer, width, lexers, monkeypatch
):
    tokens = tokenizer.encode("the cat said " * 20).ids

    def masks():
        processors.add(0, request(grammar=lark('/[a-z ]{30,260}/ "."')), [])
        return [(allowed(processors, width), processors.advance(0, [token])) for token in tokens]

    monkeypatch.setattr(matcher, "LIFE_SECONDS", math.inf)
    kept = masks()
    assert len(lexers) == 1
    monkeypatch.setattr(matcher, "LIFE_SECONDS", 0)
    monkeypatch.setattr(matcher, "LIFE_PER_COST", 0)
    assert masks() == kept
    assert len(lexers) > 3


def test_a_grammar_that_would_hold_up_every_step_fails_alone(processors, width, monkeypatch):
    monkeypatch.setattr(matcher, "MOST_MASK_SECONDS", -1)
    processors.add(0, request(grammar=lark('"x"')), [])
    processors.add(1, request(min_tokens=1), [])
    assert list(errors := apply(processors, torch.zeros(2, width), [0, 1])) == [0]
    assert "one token took it more than" in errors[0]


def test_the_tokenizer_is_read_at_start_up_and_not_beside_running_steps(
    processors, tokenizer, width, tmp_path
):
    (tmp_path / "tokenizer.json").unlink()
    processors.add(0, request(grammar=lark('"x"'), min_tokens=1, **PENALTIES), [])
    assert allowed(processors, width) == {tokenizer.token_to_id("x")}


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.count += 1
        return operation(*arguments, **(keywords or {}))


def test_launches_do_not_grow_with_the_batch_and_never_read_the_device(tokenizer, width, tmp_path):
    # A meta tensor has no values, so any read of one on the host raises.
    processors = LogitsProcessors(vocabularies.save(tokenizer, tmp_path), width, torch.device("meta"))
    generator = random.Random(0)
    for slot in range(256):
        grammar = lark("/[a-z]+/") if slot % 2 else ""
        output = [] if grammar else generator.choices(range(width), k=20)
        processors.add(slot, request(grammar=grammar, min_tokens=99, **PENALTIES), output)
    counts = []
    for slots in ([999], [0, 1], range(256)):
        logits = torch.empty(len(slots), width, device="meta")
        with Launches() as launches:
            assert apply(processors, logits, slots) == {}
        counts.append(launches.count)
    assert counts[0] == 0
    assert counts[1] == counts[2] < 50


@pytest.mark.parametrize(
    ("sampling", "text", "seen_past"),
    [
        (PENALTIES | {"min_tokens": 3}, "abab", 4),
        ({"grammar": lark("/[a-c]{2,9}/"), "min_tokens": 3}, "abca", 4),
        ({"grammar": lark("/[a-c]{2,9}/")} | PENALTIES, "abxa", 2),
        ({"grammar": lark('"ab"')}, "abab", 2),
        ({"grammar": lark('text "!"\ntext[stop="."]: /[a-c]*/')}, "abca", 4),
    ],
    ids=["penalties", "grammar", "a barred draft", "past the end", "no rolling back"],
)
def test_the_row_after_a_draft_is_as_if_the_draft_stood(
    processors, tokenizer, width, sampling, text, seen_past
):
    drafts = [tokenizer.token_to_id(letter) for letter in text]
    for slot in (0, 1):
        processors.add(slot, request(**sampling), [])
    together = noise(1 + len(drafts), width)
    assert processors.apply(together, {0: drafts}) == ({}, [seen_past + 1] if seen_past < len(drafts) else [])
    for place in range(1 + seen_past):
        for slot in (0, 1):  # looking ahead has left no trace in the first
            alone = noise(1 + len(drafts), width)[place : place + 1]
            assert apply(processors, alone, [slot]) == {}
            assert torch.equal(alone[0], together[place])
            assert processors.advance(slot, drafts[place:seen_past][:1]) == ""


def test_no_draft_stands_after_an_end_token(processors, width):
    processors.add(0, request(**PENALTIES), [])
    assert processors.apply(noise(5, width), {7: [], 0: [9, END, 9]}).refused == [3]
