"""The tokens that stand between the turns of a chat. A model that writes one has finished its answer.

Checkpoints list only some of them as end tokens, so they are found by rendering small conversations and
seeing what the template writes first for one more turn.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fourstroke.common.formats import TAGS
from fourstroke.common.markup import RESULT_CLOSE, RESULT_OPEN
from fourstroke.gateway.inputs.prompts.samples import (
    ANSWER,
    ANSWERED,
    ASKED,
    CALLING,
    NEXT,
    QUESTION,
    RESULT,
    RULES,
    THOUGHT,
    VALUE,
)
from fourstroke.gateway.inputs.prompts.template import ChatTemplate
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary
from fourstroke.gateway.protocol.request import Conversation, Message

_LIMIT = 1 << 16
_PUNCTUATION = re.compile(r"[^\w\s]")


@dataclass(frozen=True)
class TurnMarkers:
    tokens: frozenset[int] = frozenset()
    assistant: int | None = None  # the one that opens an answer

    @classmethod
    def find(cls, template: ChatTemplate, vocabulary: PromptVocabulary) -> "TurnMarkers":
        probe = _Probe(template, vocabulary)
        prompted = probe.between(ASKED, QUESTION, prompted=True)
        closing = probe.between(ANSWERED, ANSWER)
        # Some templates open the answer along with the question, whether or not they are asked to.
        openers = [*probe.opener(probe.between(ASKED, QUESTION), prompted), *probe.opener([], prompted)]
        found = {*openers, *filter(vocabulary.is_special, closing)}
        for role in ("user", "system"):
            found |= probe.opener(closing, probe.between([*ANSWERED, Message(role, NEXT)], ANSWER, NEXT))
        found |= probe.opener(
            probe.between(ASKED, "", QUESTION),
            probe.between([Message("system", RULES), *ASKED], "", RULES),
        )
        found |= probe.opener(probe.between(CALLING, VALUE), probe.between([*CALLING, RESULT], VALUE, NEXT))

        # Some formats write a marker again between the parts of one answer.
        found -= {*probe.between(CALLING, THOUGHT, ANSWER), *probe.between(CALLING, ANSWER, VALUE)}
        found -= {vocabulary.find(tag) for tag in TAGS}
        markers = frozenset(token for token in found if token < vocabulary.size)
        return cls(markers, next((token for token in openers if token in markers), None))

    def is_answering(self, prompt: Sequence[int]) -> bool:
        """Whether a raw prompt ends inside the assistant's turn."""
        if self.assistant not in prompt:
            return False
        return next(token for token in reversed(prompt) if token in self.tokens) == self.assistant


def find_role_markers(template: ChatTemplate, vocabulary: PromptVocabulary) -> set[int]:
    """The added tokens that open or close a message of any role, apart from the tags inside messages."""
    probe, system = _Probe(template, vocabulary), Message("system", RULES)
    samples = [
        ASKED,
        [system, *ASKED],
        [*ANSWERED, *ASKED],
        [*ANSWERED, system],
        [*CALLING, RESULT, *ANSWERED[1:]],
    ]
    written = {token for sample in samples for token in probe.between(sample, "", prompted=True)}
    names = {token: vocabulary.name(token) for token in written if vocabulary.is_added(token)}
    # A word or a sign that was added to the vocabulary is no marker, even if the template uses it.
    return {
        token
        for token, name in names.items()
        if name not in (*TAGS, RESULT_OPEN, RESULT_CLOSE) and _PUNCTUATION.search(name) and len(name) > 2
    }


@dataclass(frozen=True)
class _Probe:
    template: ChatTemplate
    vocabulary: PromptVocabulary

    def between(
        self, messages: list[Message], start: str, end: str = "", prompted: bool = False
    ) -> list[int]:
        """The tokens, except blanks, from one text or the beginning to another or the end."""
        text = self.template.try_render(Conversation(messages, add_generation_prompt=prompted))
        if start not in text or end not in (text := text[text.index(start) + len(start) :]):
            return []
        gap = self.vocabulary.find_specials(text[: text.index(end)] if end else text)
        return [
            token
            for token in self.vocabulary.encode(gap, _LIMIT)
            if self.vocabulary.token_bytes(token).strip()
        ]

    def opener(self, without: list[int], with_turn: list[int]) -> set[int]:
        """The first token that a turn adds, if it is a marker and not plain text."""
        first = next((token for token, other in zip_longest(with_turn, without) if token != other), None)
        return {first} if first is not None and self.vocabulary.is_added(first) else set()
