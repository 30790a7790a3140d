"""Puts a conversation of any format into the shape that chat templates assume."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from fourstroke.gateway.protocol.request import Conversation, Message

_NO_RESULT = "[No result was sent for this call.]"
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give full and detailed answers."}


def tidy(conversation: Conversation, part_separator: str) -> Conversation:
    messages = [
        replace(message, content=part_separator.join(message.parts), parts=()) if message.parts else message
        for message in conversation.messages
    ]
    messages = _place_results(messages)
    if wish := _VERBOSITY.get(conversation.verbosity or ""):
        if messages[0].role == "system":
            messages[0] = replace(messages[0], content=f"{messages[0].content}\n\n{wish}")
        else:
            messages.insert(0, Message("system", wish))
    return replace(conversation, messages=messages, verbosity=None)


@dataclass
class _Step:
    """A message, and the results that belong after it."""

    message: Message | None
    answers: dict[int, list[Message]] = field(default_factory=dict)  # by the place of their call
    strays: deque[Message] = field(default_factory=deque)  # results that name no call

    def messages(self) -> Iterator[Message]:
        if self.message:
            yield self.message
            for place in range(max(self.answers, default=-1) + 1):
                if results := self.answers.get(place):
                    text = "\n".join(result.content for result in results)
                    revealed = [name for result in results for name in result.revealed_tools]
                    yield replace(results[0], content=text, revealed_tools=revealed)
                elif self.strays:
                    yield self.strays.popleft()
                else:
                    yield Message("tool", _NO_RESULT, call_id=self.message.calls[place].id)
        yield from self.strays


def _place_results(messages: Sequence[Message]) -> list[Message]:
    """Templates pair results with calls by position, while agents send them as they finish, or never."""
    steps = [_Step(None)]
    callers: dict[str, tuple[_Step, deque[int]]] = {}  # some clients use an id again, even within a message
    for message in messages:
        if message.role != "tool":
            steps.append(step := _Step(message))
            places: dict[str, deque[int]] = {}
            for place, call in enumerate(message.calls):
                places.setdefault(call.id, deque()).append(place)
            callers |= {call_id: (step, found) for call_id, found in places.items() if call_id}
        elif message.call_id in callers:
            step, open_places = callers[message.call_id]
            place = open_places.popleft() if len(open_places) > 1 else open_places[0]
            step.answers.setdefault(place, []).append(message)
        else:
            steps[-1].strays.append(message)
    return [message for step in steps for message in step.messages()]
