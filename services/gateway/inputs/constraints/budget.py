"""Bounds all the work on one request's grammar, with its trials and whatever references repeat.

Work is counted, not timed, so that a request gets the same answer on a busy machine.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar

MOST_STEPS = 5_000_000  # each is about a microsecond
PART_STEPS = 10  # for one part of a schema
CLASS_STEPS = 3000  # for a class such as all letters

_WIDE_CLASS = re.compile(r"\\[pPwWDS]|-(?:\\[uUx]|[^\0-\x7f])")
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]{0,8}i|/[lmsux]{0,5}i[lmsux]{0,5}\b")

_spent: ContextVar[int] = ContextVar("steps")


class OverBudget(Exception):
    """Unlike an unenforceable schema, it is never a reason to go on with less."""

    def __init__(self) -> None:
        super().__init__(f"the request's schemas and grammars take over {MOST_STEPS} steps to compile")


@contextlib.contextmanager
def budgeted() -> Iterator[None]:
    fresh = _spent.set(0)
    try:
        yield
    finally:
        _spent.reset(fresh)


def spend(steps: int) -> None:
    _spent.set(spent := _spent.get() + steps)
    if spent > MOST_STEPS:
        raise OverBudget


def spend_on_patterns(text: str) -> None:
    """llguidance spells out each class of Unicode, and to ignore case it goes through every character."""
    spend(len(text) // 10 + CLASS_STEPS * (text.count(r"\p") + text.count(r"\P")))
    if _IGNORES_CASE.search(text):
        spend(2 * CLASS_STEPS * len(_WIDE_CLASS.findall(text)))
