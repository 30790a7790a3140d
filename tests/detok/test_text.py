"""Tokens to text: spelling, stop strings, and what a delta says about its tokens."""

import random

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.detok.detokenizer import IncrementalDetokenizer
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.v1.detok_pb2 import THINKING_OPEN, Decoding
from fourstroke.v1.request_pb2 import (
    FINISH_END_TOKEN,
    FINISH_ERROR,
    FINISH_LENGTH,
    FINISH_STOP_STRING,
    Progress,
    Score,
)
from tests.detok import vocabularies
from tests.detok.helpers import decoder_of, gather, parse, stream

KINDS = ["byte_level", "byte_fallback", "unigram", "word_piece", "word_level"]
TEXT = 'The cat said "Grüße, 你好 🤔"  and left at <think> 12.\n'


def spell(vocabulary, tokens, **settings):
    decoder = IncrementalDetokenizer(vocabulary, Decoding(**settings))
    log = [*(Progress(tokens=[token]) for token in tokens), Progress(finish=FINISH_LENGTH)]
    return gather(map(decoder.feed, log)).content


@pytest.fixture(params=[*KINDS, "glm"])
def loaded(request, tmp_path):
    if request.param == "glm":
        checkpoint = vocabularies.glm_checkpoint()
    else:
        checkpoint = vocabularies.save(getattr(vocabularies, request.param)(), tmp_path)
    return request.param, checkpoint.load_tokenizer(), OutputVocabulary.load(checkpoint)


def test_text_equals_the_tokenizers_own_decoding(loaded):
    kind, tokenizer, vocabulary = loaded
    generator, size = random.Random(0), tokenizer.get_vocab_size()
    ids = [*range(size + 3), *[*vocabulary.special] * 3]
    if kind == "byte_fallback":  # it spoils a whole run of bytes for one bad one, which no stream can do
        ids = [token for token in ids if not 2 + 0x80 <= token < 2 + 0x100]
    logs = [generator.choices(ids[-generator.choice([300, len(ids)]) :], k=12) for _ in range(200)]
    logs += [generator.choices(ids[:300], k=12) for _ in range(200)]
    if kind in ("byte_level", "byte_fallback", "glm"):
        logs.append(tokenizer.encode(TEXT).ids)
    for tokens in logs:
        for keep in (False, True):
            expected = tokenizer.decode(tokens, skip_special_tokens=not keep)
            assert spell(vocabulary, tokens, keep_special_tokens=keep) == expected


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_text_continues_the_prompt_even_inside_a_character(kind, tmp_path):
    tokenizer = getattr(vocabularies, kind)()
    vocabulary = OutputVocabulary.load(vocabularies.save(tokenizer, tmp_path))
    prompt, tokens = tokenizer.encode("at").ids, tokenizer.encode("at at🤔").ids
    assert spell(vocabulary, tokens[len(prompt) :], context=prompt) == " at🤔"
    assert spell(vocabulary, tokens[-2:], context=tokens[:-2]) == "🤔"


def test_a_broken_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": {}}')
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        OutputVocabulary.load(Checkpoint("test", tmp_path))


def test_invalid_bytes_and_real_replacement_characters_are_never_held_back():
    deltas = list(stream([b"\x80", "\ufffd", b"\xff"] * 500, Decoding()))
    assert [delta.pieces[0].content for delta in deltas[:-1]] == ["\ufffd"] * 1500


def test_an_end_token_is_logged_but_not_spelled():
    progress = Progress(
        id="r", tokens=[0, 1], finish=FINISH_END_TOKEN, cached_tokens=3, prompt_scores=[Score()]
    )
    delta = decoder_of(["a", "."], Decoding()).feed(progress)
    assert (delta.progress, gather([delta]).content) == (progress, "a")


def test_a_stop_token_is_spelled_if_stops_are_included():
    decoder = decoder_of(["a", "."], Decoding(include_stop_string=True))
    assert gather([decoder.feed(Progress(tokens=[0, 1], finish=FINISH_END_TOKEN))]).content == "a."


def test_an_error_keeps_its_message_and_releases_held_text():
    progress = Progress(tokens=[0], finish=FINISH_ERROR, error="lost")
    delta = decoder_of([b"a#\xe4"], Decoding(stop=["##"])).feed(progress)
    assert (delta.progress, gather([delta]).content) == (progress, "a#\ufffd")


@pytest.mark.parametrize(("include", "content"), [(False, "a "), (True, "a END")])
def test_a_stop_string_cuts_the_log_after_the_token_that_completes_it(include, content):
    decoder = decoder_of(["a E", "N", "D b", "c"], Decoding(stop=["END"], include_stop_string=include))
    scores = [Score(rank=rank) for rank in range(4)]
    delta = decoder.feed(Progress(tokens=range(4), scores=scores, finish=FINISH_LENGTH))
    assert delta.progress == Progress(tokens=range(3), scores=scores[:3], finish=FINISH_STOP_STRING)
    assert (gather([delta]).content, delta.stop_string) == (content, "END")


@pytest.mark.parametrize(
    ("text", "stops", "content", "stop"),
    [
        ("xabcd", ["abcd", "bc"], "xa", "bc"),  # completes first, though it starts later
        ("xabc", ["bc", "abc"], "x", "abc"),  # of two that complete together, the longer
        ("aaab", ["aab"], "a", "aab"),
        ("a.b*c", [".*", ""], "a.b*c", ""),
    ],
)
def test_the_stop_string_that_completes_first_wins(text, stops, content, stop):
    message = parse(text, Decoding(stop=stops))
    assert (message.content, message.stop_string) == (content, stop)


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    deltas = stream(["one #", "# two", " #", "x#"], Decoding(stop=["###"]))
    assert [gather([delta]).content for delta in deltas] == ["one ", "## two", " ", "#x", "#"]


def test_stop_strings_wait_for_min_tokens():
    assert gather(stream(list("a;b;c;d"), Decoding(stop=[";"], min_tokens=4))).content == "a;b;c"
    assert gather(stream(list("a;b;c;d"), Decoding(stop=[";"], min_tokens=3))).content == "a;b"


def test_a_stop_string_does_not_reach_back_into_the_reasoning():
    message = parse("a</think>bc", Decoding(stop=["ab", "</think>"], thinking=THINKING_OPEN))
    assert (message.reasoning, message.content, message.stop_string) == ("a", "bc", "")
