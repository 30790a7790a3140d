"""The tokens that stand between the turns of a chat. A model that writes one has finished its answer.

Checkpoints list only some of them as end tokens, so they are found by rendering small conversations and
seeing what the template writes first for one more turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fourstroke.common.markup import TAGS
from fourstroke.gateway.inputs.prompts.template import ChatTemplate
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import Conversation, FunctionCall, Message

_RULES, _QUESTION, _THOUGHT, _ANSWER, _VALUE, _NEXT = (f"sample{letter}text" for letter in "ABCDEF")
_CALL_ID = "call00001"  # some templates insist on nine characters
_LIMIT = 1 << 16


@dataclass(frozen=True)
class TurnMarkers:
    tokens: frozenset[int] = frozenset()
    assistant: int | None = None  # the one that opens an answer

    @classmethod
    def find(cls, template: ChatTemplate, vocabulary: PromptVocabulary) -> "TurnMarkers":
        probe = _Probe(template, vocabulary)
        asked = [Message("user", _QUESTION)]
        answered = [*asked, Message("assistant", _ANSWER)]
        calling = [
            *asked,
            Message("assistant", _ANSWER, _THOUGHT, [FunctionCall(_CALL_ID, "f", {"key": _VALUE})]),
        ]

        prompted = probe.between(asked, _QUESTION, prompted=True)
        closing = probe.between(answered, _ANSWER)
        # Some templates open the answer along with the question, whether or not they are asked to.
        openers = [*probe.opener(probe.between(asked, _QUESTION), prompted), *probe.opener([], prompted)]
        found = {*openers, *filter(vocabulary.is_special, closing)}
        for role in ("user", "system"):
            found |= probe.opener(closing, probe.between([*answered, Message(role, _NEXT)], _ANSWER, _NEXT))
        found |= probe.opener(
            probe.between(asked, "", _QUESTION),
            probe.between([Message("system", _RULES), *asked], "", _RULES),
        )
        result = Message("tool", _NEXT, call_id=_CALL_ID)
        found |= probe.opener(
            probe.between(calling, _VALUE), probe.between([*calling, result], _VALUE, _NEXT)
        )

        # Some formats write a marker again between the parts of one answer.
        found -= {*probe.between(calling, _THOUGHT, _ANSWER), *probe.between(calling, _ANSWER, _VALUE)}
        found -= {vocabulary.find(tag) for tag in TAGS}
        markers = frozenset(token for token in found if token < vocabulary.size)
        return cls(markers, next((token for token in openers if token in markers), None))

    def is_answering(self, prompt: Sequence[int]) -> bool:
        """Whether a raw prompt ends inside the assistant's turn."""
        if self.assistant not in prompt:
            return False
        return next(token for token in reversed(prompt) if token in self.tokens) == self.assistant


@dataclass(frozen=True)
class _Probe:
    template: ChatTemplate
    vocabulary: PromptVocabulary

    def between(
        self, messages: list[Message], start: str, end: str = "", prompted: bool = False
    ) -> list[int]:
        """The tokens, except blanks, from one text or the beginning to another or the end."""
        try:
            segments = self.template.render(Conversation(messages, add_generation_prompt=prompted)).segments
        except ApiError:  # the template has no such conversations
            return []
        text = "".join(self.vocabulary.name(s) if isinstance(s, int) else s for s in segments)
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
