"""Slices give the tokens of the whole text, and neither they nor their cache grow with it."""

import random

import pytest
from tokenizers import Tokenizer

from fourstroke.gateway.inputs.prompts import slicing, token_cache
from fourstroke.gateway.inputs.prompts.slicing import Unbroken, slice_text
from fourstroke.gateway.inputs.prompts.token_cache import TokenCache
from tests.detok import vocabularies
from tests.support.published import glm_folder

ATOMS = [*vocabularies.TAGS, *vocabularies.CORPUS[0].split(), *" \n\r\t'.,_-/1at好。é\u0301🤔", "'s", " at"]
ATOMS += ["7" * 400, "a" * 300, " " * 300, "\n" * 9]


def glm():
    return Tokenizer.from_file(str(glm_folder() / "tokenizer.json"))


@pytest.mark.parametrize("make", [glm, vocabularies.byte_level, vocabularies.byte_fallback])
def test_slices_have_the_tokens_of_the_whole(make, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_CHARACTERS", 300)
    tokenizer, text = make(), "".join(random.Random(0).choices(ATOMS, k=3000))

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    slices = list(slice_text(text, encode))
    assert len(slices) > 50
    assert sum(each.new_characters for each in slices) == len(text)
    assert [token for each in slices for token in encode(each.text)[each.known_tokens :]] == encode(text)


@pytest.mark.parametrize("letter", "a好🤔")
def test_a_word_has_a_limit(letter):
    def lengths(count):
        text = "-" * slicing.SLICE_CHARACTERS + letter * count
        return [len(each.text) for each in slice_text(text, lambda text: [])]

    most = slicing.MOST_UNBROKEN_BYTES // len(letter.encode())
    assert lengths(most) == [slicing.SLICE_CHARACTERS + most]
    with pytest.raises(Unbroken):
        lengths(most + 1)


def test_the_cache_counts_tokens_and_keeps_salts_apart(monkeypatch):
    monkeypatch.setattr(token_cache, "MOST_BYTES", 10_000)
    asked = []
    cache = TokenCache(lambda text: asked.append(text[0]) or [7] * 1000)
    for letter, salt in zip("aaabca", ["", "", "other", "", "", "other"], strict=True):
        assert list(cache.encode(letter * 64, salt)) == [7] * 1000
    assert asked == [*"aabca"]
