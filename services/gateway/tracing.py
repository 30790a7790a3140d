"""What is noted about one HTTP request while it is answered. The logs of all four services carry its id."""

import re
import time
import uuid
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

_USABLE = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)  # anything else could forge a line of the log
_MOST_PHASES = 128  # so that a request of many choices cannot crowd other traces out

Attributes = Mapping[str, str | int | float]


class Interval(NamedTuple):
    name: str
    start: float  # by time.monotonic
    end: float
    attributes: Attributes


@dataclass
class Trace:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.monotonic)
    user_agent: str = ""
    is_chosen: bool = False  # by the client
    tenant: str | None = None  # its name, once that is known
    refusal: str = ""  # what the client was told instead of an answer
    headers: Mapping[str, str] = field(default_factory=dict)  # that the reply gets, whatever its status
    phases: list[Interval] = field(default_factory=list)
    attributes: dict[str, str | int | float] = field(default_factory=dict)  # never a client's text

    def adopt(self, chosen: str) -> str:
        """The first usable id that the client gives holds, so the header outranks the body."""
        if not self.is_chosen and _USABLE.fullmatch(chosen):
            self.id, self.is_chosen = chosen, True
        return self.id

    def note(self, name: str, start: float, end: float, attributes: Attributes | None = None) -> None:
        if len(self.phases) < _MOST_PHASES:
            self.phases.append(Interval(name, start, end, attributes or {}))


_current: ContextVar[Trace] = ContextVar("trace")


def begin_trace(user_agent: str) -> Trace:
    _current.set(trace := Trace(user_agent=user_agent))
    return trace


def current_trace() -> Trace:
    return _current.get(None) or Trace()
