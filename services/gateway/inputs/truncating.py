"""Shortens a prompt whose request allows it: by tokens, or by its oldest messages."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from fourstroke.gateway.protocol.request import Conversation


def cut_tokens(
    ids: Sequence[int], most: int, side: Literal["left", "right"], opening: int = 0, closing: int = 0
) -> Sequence[int]:
    """The tokens that the tokenizer put before and after the text are kept, if there is room for them."""
    if len(ids) <= most:
        return ids
    if opening + closing > most:
        opening = closing = 0
    head = opening if side == "left" else most - closing
    return [*ids[:head], *ids[len(ids) - (most - head) :]]


def drop_oldest(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Whole turns go first, then steps of the last turn, each with its results.

    The opening system messages, the last user message and the last step stay, even if they do not fit.
    """
    if fits(conversation):
        return conversation
    messages = conversation.messages
    start = next((place for place, message in enumerate(messages) if message.role != "system"), 0)
    turns = [place for place, message in enumerate(messages) if message.role == "user"]
    task = turns[-1:]
    steps = [place for place, message in enumerate(messages) if message.role == "assistant"]
    cuts = [*turns, *(place for place in steps if [place] > task)]
    if not cuts:
        return conversation

    def from_cut(index: int) -> Conversation:
        kept = [messages[place] for place in task if place < cuts[index]]
        return replace(conversation, messages=[*messages[:start], *kept, *messages[cuts[index] :]])

    first = bisect_left(range(len(cuts) - 1), True, key=lambda index: fits(from_cut(index)))
    # Rounded up, the cut stays where it is for several turns, and so does the cached prefix.
    stride = 1 << max((len(cuts) - first).bit_length() - 3, 0)
    return from_cut(first + -first % stride)
