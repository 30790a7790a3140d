"""Collects the messages of a conversation from the parts, blocks or items of any format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.api.content import AnyPart, OtherPart, ThinkingPart, ToolReferencePart, read_texts
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json, count_values
from fourstroke.gateway.protocol.request import (
    FunctionCall,
    Message,
    Role,
    TextTooLong,
    read_arguments,
)

MOST_ARGUMENT_VALUES = 1 << 22  # in JSON inside strings, which the limit on a body's values does not see


@dataclass
class _Draft:
    role: Role
    name: str = ""
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[FunctionCall] = field(default_factory=list)
    call_id: str = ""
    revealed_tools: Sequence[str] = ()

    def message(self) -> Message:
        reasoning = "\n".join(filter(None, self.thoughts)) if self.thoughts else None
        message = Message(self.role, "", reasoning, self.calls, self.call_id, self.revealed_tools, self.name)
        return message.with_parts(self.texts)


class Transcript:
    """An assistant's reasoning, text and calls may come one by one, and make one message."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._characters = 0
        self._values = 0

    def messages(self) -> list[Message]:
        return [draft.message() for draft in self._drafts]

    def begin(self, role: Role, name: str = "") -> None:
        self._drafts.append(_Draft(role, name))

    def say(self, role: Role, content: str | Iterable[AnyPart], name: str = "") -> None:
        if role != "assistant":
            self._drafts.append(_Draft(role, name, self._admit(read_texts(content))))
        elif isinstance(content, str):
            self._assistant().texts += self._admit([content])
        else:
            for part in content:
                if isinstance(part, ThinkingPart):
                    self._add_thought(part.read())
                elif not (isinstance(part, OtherPart) and part.type == "redacted_thinking"):
                    self._assistant().texts += self._admit(read_texts([part]))

    def think(self, reasoning: str) -> None:
        """Reasoning opens a message, so after text or calls it opens another."""
        if (draft := self._assistant()).calls or draft.texts:
            self.begin("assistant")
        self._add_thought(reasoning)

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        self._assistant().calls.append(FunctionCall(call_id, name, self.read_arguments(arguments)))

    def read_arguments(self, arguments: Any) -> Json:
        if isinstance(arguments, str) and self._admit([arguments]):
            self._values += count_values(arguments.encode(), MOST_ARGUMENT_VALUES)
            if self._values > MOST_ARGUMENT_VALUES:
                problem = f"The arguments of all calls have over {MOST_ARGUMENT_VALUES} JSON values."
                raise ApiError(problem, "messages")
        return read_arguments(arguments)

    def result(
        self, call_id: str, content: str | Sequence[AnyPart], revealed: Sequence[str] = (), name: str = ""
    ) -> None:
        if not isinstance(content, str):
            revealed = [part.name for part in content if isinstance(part, ToolReferencePart)]
            content = [part for part in content if not isinstance(part, ToolReferencePart)]
        texts = self._admit(read_texts(content))
        self._drafts.append(_Draft("tool", name, texts, call_id=call_id, revealed_tools=revealed))

    def _add_thought(self, reasoning: str) -> None:
        self._admit([reasoning])
        self._assistant().thoughts.append(reasoning)

    def _admit(self, texts: list[str]) -> list[str]:
        """Those that are not empty. They are counted before anything joins them."""
        self._characters += sum(map(len, texts))
        if self._characters > MOST_CHARACTERS:
            raise TextTooLong("messages")
        return [text for text in texts if text]

    def _assistant(self) -> _Draft:
        if not self._drafts or self._drafts[-1].role != "assistant":
            self.begin("assistant")
        return self._drafts[-1]
