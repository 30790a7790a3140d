"""The budget closes the reasoning where, and only where, detok would still be reading some."""

import random
import re

import pytest
import torch

from fourstroke.common.formats import GLM
from fourstroke.common.tokens import pack_ids
from fourstroke.detok.parser import OutputParser
from fourstroke.gateway.inputs.constraints import build_grammar
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL, Decoding
from fourstroke.v1.request_pb2 import ThinkingBudget
from tests.worker.runner.logits_processors.test_logits_processors import (
    Launches,
    allowed,
    apply,
    lark,
    request,
)

CLOSE = "</think>"


@pytest.fixture
def spell(tokenizer):
    """One token for each piece between bars, or else for each of its bytes."""

    def spell(text):
        ids = []
        for piece in filter(None, text.split("|")):
            whole = tokenizer.token_to_id(piece)
            letters = "".join(part for part, _ in tokenizer.pre_tokenizer.pre_tokenize_str(piece))
            ids += map(tokenizer.token_to_id, letters) if whole is None else [whole]
        return ids

    return spell


def budgeted(tokens, closing, opened=True, **sampling):
    budget = ThinkingBudget(tokens=tokens, open=opened, closing=closing, tool_format=GLM.number)
    return request(thinking_budget=budget, **sampling)


def forced(processors, width):
    left = allowed(processors, width)
    return None if len(left) == width else left


@pytest.mark.parametrize(
    ("opened", "tokens", "output", "closes"),
    [
        (True, 0, "", True),
        (True, 3, "x|y", False),
        (True, 3, "x|y|z", True),
        (True, 3, "x|y|</think>|z", False),
        (True, 9, "x|</|think>|<think>|xxxxxxxxxx", False),
        (False, 0, "", False),
        (False, 0, "<think>", True),
        (False, 2, "\n|<think>|x", False),
        (False, 2, "\n|<think>|x|y", True),
        (False, 2, "<|think>|x|y", True),
        (False, 2, "x|<think>|x|y", False),
        (True, 2, "x|<tool_call>", False),
        (True, 2, "x|<tool_call>|f|<arg_key>|k", False),
        (True, 2, "x|<tool_call>| is a tag", True),
        (True, 2, "x|<tool_call>|" + "f" * 1024, True),
    ],
    ids=lambda value: str(value)[:40],
)
def test_when_the_reasoning_is_closed(processors, width, spell, opened, tokens, output, closes):
    processors.add(0, budgeted(tokens, spell(CLOSE), opened), spell(output))
    assert forced(processors, width) == (set(spell(CLOSE)) if closes else None)


@pytest.mark.parametrize(("output", "rest"), [("xyz", CLOSE), ("x<|/", "think>"), ("x<|<", "/think>")])
def test_a_mark_of_several_tokens_goes_on_from_what_is_written(processors, width, spell, output, rest):
    processors.add(0, budgeted(3, spell("<|/think>")), spell(output))
    for token in spell("|".join(rest)):
        assert forced(processors, width) == {token}
        processors.advance(0, [token])
    assert forced(processors, width) is None


def test_it_agrees_with_the_parser_after_any_drafts_and_after_a_resume(processors, tokenizer, width, spell):
    pieces = ["<think>", CLOSE, "<|think>", "</|think>", "</|th", "<tool_call>", "<arg_key>", *"f \n.", "é"]
    generator, verdicts = random.Random(0), set()
    for _ in range(400):
        opened = generator.random() < 0.5
        log = spell("|".join(generator.choices(pieces, k=generator.randint(0, 7))))
        resumed, known = sorted(generator.randint(0, len(log)) for _ in range(2))
        processors.add(0, budgeted(0, spell(CLOSE), opened), log[:resumed])
        processors.advance(0, log[resumed:known])
        logits = torch.zeros(1 + len(log) - known, width)
        assert processors.apply(logits, {0: log[known:]}) == ({}, [])
        for end, row in enumerate(logits, known):
            thinking = THINKING_OPEN if opened else THINKING_OPTIONAL
            parser = OutputParser(Decoding(thinking=thinking, tool_format=GLM.number))
            parser.feed(text := tokenizer.decode(log[:end]).removesuffix("\ufffd"))
            reasons = any(kind == "reasoning" and said.endswith("!") for kind, said in parser.feed("!"))
            head = re.search(r"<tool_call>\s*([\w.]+\s*(</?t?)?)?\Z", text)  # which may yet become a call
            assert bool(row.isinf().any()) == (reasons and not head), text
            verdicts.add(reasons)
    assert verdicts == {True, False}


def test_the_mark_outranks_every_rule_but_a_grammar(processors, width, spell):
    [close], [x] = spell(CLOSE), spell("x")
    rules = {
        "allowed_token_ids": pack_ids([x]),
        "bad_words": [pack_ids([close])],
        "logit_bias": {close: -100},
    }
    processors.add(0, budgeted(1, [close], min_tokens=9, **rules), [])
    for token in (x, close, x):
        assert allowed(processors, width) == {token}
        processors.advance(0, [token])
    processors.add(0, budgeted(0, [close], grammar=lark('"x"')), [])
    failure = "No token is left to sample under thinking_token_budget and the grammar."
    assert apply(processors, torch.zeros(1, width), [0]) == {0: failure}


@pytest.mark.parametrize("written", [1, 2, 3, 4])
def test_under_a_grammar_the_last_character_is_finished_first(processors, tokenizer, width, spell, written):
    grammar = build_grammar(structured_outputs={"choice": ["x"]}, thinking=THINKING_OPEN)
    log = spell("😀")[:written]
    processors.add(0, budgeted(written, spell(CLOSE), grammar=grammar), log)
    for _ in range(4 - written + 2):
        log.append(max(allowed(processors, width)))
        assert processors.advance(0, log[-1:]) == ""
    text = tokenizer.decode(log)
    assert text[1:] == "</think>x" and text[0] != "\ufffd"


def test_a_budget_launches_nothing_until_it_binds(processors, width, spell):
    processors.add(0, budgeted(4, spell(CLOSE)), spell("x"))
    logits = torch.zeros(3, width)
    with Launches() as launches:
        assert processors.apply(logits, {0: spell("yz")}) == ({}, [])
    assert launches.count == 0


def test_a_mark_that_the_model_cannot_write_fails_the_request(processors, width):
    processors.add(0, budgeted(4, [width + 9]), [])
    assert "cannot write </think>" in apply(processors, torch.zeros(1, width), [0])[0]
