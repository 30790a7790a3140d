"""Whatever a template cannot show of tools, calls and results is written into plain messages."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from fourstroke.common.formats.base import ToolFormat, Vouch
from fourstroke.common.markup import RESULT_CLOSE, RESULT_OPEN
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import Message


@dataclass(frozen=True)
class ToolSupport:
    """What a template shows by itself."""

    tools: bool = False
    calls: Literal["objects", "texts"] | None = None  # the form in which it takes their arguments
    results: bool = False


def spell_out_tools(
    messages: Sequence[Message],
    tools: Sequence[Json],
    support: ToolSupport,
    tool_format: ToolFormat,
    vouch: Vouch,
) -> list[Message]:
    plain = list(_one_call_each(messages) if tool_format.one_call_per_turn else messages)
    if not support.results:
        plain = list(_results_as_questions(plain, vouch))
    if not support.calls:
        plain = [_calls_as_text(each, tool_format, vouch) if each.calls else each for each in plain]
    if tools and not support.tools:
        system = plain.pop(0) if plain[0].role == "system" else Message("system")
        plain.insert(0, replace(system, content=tool_format.list_tools(system.content, tools, vouch)))
    return plain


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call becomes a turn, followed by its result. Results come in the order of their calls."""
    later: deque[Message] = deque()
    is_answered = False
    for message in messages:
        if message.role != "tool":
            yield from later
            later = deque(Message("assistant", calls=[call]) for call in message.calls[1:])
        elif is_answered and later:
            yield later.popleft()
        is_answered = message.role == "tool"
        yield replace(message, calls=message.calls[:1])
    yield from later


def _results_as_questions(messages: Sequence[Message], vouch: Vouch) -> Iterator[Message]:
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            results = (f"{vouch(RESULT_OPEN)}\n{result.content}\n{vouch(RESULT_CLOSE)}" for result in run)
            yield Message("user", "\n".join(results))
        else:
            yield from run


def _calls_as_text(message: Message, tool_format: ToolFormat, vouch: Vouch) -> Message:
    calls = [(call.name, call.arguments) for call in message.calls]
    return replace(message, content=tool_format.write_calls(message.content, calls, vouch), calls=[])
