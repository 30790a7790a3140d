"""Gives each HTTP request an id, which the logs of all four services carry."""

import re
import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = (b"x-request-id", b"request-id")  # OpenAI's SDK reads the first, and Anthropic's the second
_USABLE = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)  # anything else could forge a line of the log


@dataclass
class Trace:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived: float = field(default_factory=time.monotonic)
    user_agent: str = ""
    is_chosen: bool = False  # by the client

    def adopt(self, chosen: str) -> str:
        """The first usable id that the client gives holds, so the header outranks the body."""
        if not self.is_chosen and _USABLE.fullmatch(chosen):
            self.id, self.is_chosen = chosen, True
        return self.id


_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    return _current.get(None) or Trace()


class TraceRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        trace = Trace(user_agent=headers.get("user-agent", ""))
        trace.adopt(headers.get("x-request-id", ""))
        _current.set(trace)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(name, trace.id.encode()) for name in _HEADERS]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        await self._app(scope, receive, send_with_id)
