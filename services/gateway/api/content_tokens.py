"""Finds the output tokens that spell a reply's content, apart from its reasoning, calls and markup."""

import codecs

from fourstroke.gateway.engine.reply import Choice
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary


class ContentTokens:
    def __init__(self, choice: Choice, vocabulary: PromptVocabulary, skip_special: bool) -> None:
        self._choice = choice
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._read = self._given = 0  # tokens
        self._text = ""  # what has been read and not yet found
        self._ends: list[int] = []  # for each character of it, how many tokens it takes to spell it

    def take(self, content: str, follows_call: bool) -> range:
        """The places of the tokens behind the next stretch of content. No token is given twice."""
        self._read_on()
        # A call's markup may hold the same characters as the text after it.
        start = self._text.rfind(content) if follows_call else self._text.find(content)
        if start < 0:
            return range(0)
        end = start + len(content)
        first = max(self._given, min(self._ends[start - 1], self._ends[start] - 1) if start else 0)
        self._given = self._ends[end - 1]
        self._text, self._ends = self._text[end:], self._ends[end:]
        return range(first, self._given)

    def _read_on(self) -> None:
        choice, vocabulary = self._choice, self._vocabulary
        self._given = max(self._given, choice.reasoning_tokens)
        pieces = [self._text]
        # The token that ends the reasoning may also begin the content, if its tag is not a token of its own.
        shared = choice.reasoning_tokens and not vocabulary.is_added(
            choice.tokens[choice.reasoning_tokens - 1]
        )
        for place in range(max(self._read, choice.reasoning_tokens - bool(shared)), len(choice.tokens)):
            token = choice.tokens[place]
            is_skipped = self._skip_special and vocabulary.is_special(token)
            pieces.append(self._utf8.decode(b"" if is_skipped else vocabulary.token_bytes(token)))
            self._ends += [place + 1] * len(pieces[-1])
        self._read = len(choice.tokens)
        if choice.finish_reason:
            pieces.append(self._utf8.decode(b"", final=True))
            self._ends += [self._read] * len(pieces[-1])
        self._text = "".join(pieces)
