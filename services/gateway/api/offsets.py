"""Where each token of a completion starts in the text that the client gets, in characters."""

import re
from collections.abc import Sequence
from itertools import accumulate

from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_BLANKS = re.compile(rb"\s*")
_REWRITTEN_BYTES = 64  # how far to look for a token after text that the tokenizer normalised


def locate_prompt(vocabulary: PromptVocabulary, tokens: Sequence[int], text: str, framed: bool) -> list[int]:
    """The text lacks what a tokenizer adds, such as a BOS or a first space, and has what it swallows."""
    opening, closing = (len(vocabulary.opening), len(vocabulary.closing)) if framed else (0, 0)
    data, offsets = text.encode(), [0] * opening
    done = characters = 0
    for token in tokens[opening : len(tokens) - closing]:
        start, end = _match(vocabulary.token_bytes(token), data, done)
        offsets.append(characters + _count_characters(data[done:start]))
        done, characters = end, characters + _count_characters(data[done:end])
    return offsets + [len(text)] * closing


def locate_output(
    vocabulary: PromptVocabulary, tokens: Sequence[int], start: int, skip_special: bool
) -> list[int]:
    """One more than `tokens`: the last is where the next would start."""
    lengths = (
        0
        if skip_special and vocabulary.is_special(token)
        else _count_characters(vocabulary.token_bytes(token))
        for token in tokens
    )
    return list(accumulate(lengths, initial=start))


def _match(spelling: bytes, data: bytes, done: int) -> tuple[int, int]:
    """The bytes that a token stands for; none if the text does not show it."""
    for form in (spelling, spelling.removeprefix(b" ")):
        if data.startswith(form, done):
            return done, done + len(form)
    blanks = _BLANKS.match(data, done)
    assert blanks is not None
    start = data.find(spelling, done, blanks.end() + _REWRITTEN_BYTES + len(spelling))
    return (done, done) if start < 0 else (start, start + len(spelling))


def _count_characters(data: bytes) -> int:
    return len(data.translate(None, _CONTINUATION_BYTES))
