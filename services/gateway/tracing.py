"""Gives each HTTP request an id, which the logs of all four services carry."""

import re
import time
import uuid
from contextvars import ContextVar
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"
_USABLE = re.compile(rb"[\w.:/+=@-]{1,128}")  # anything else could forge a line of the log


class Trace(NamedTuple):
    id: str
    arrived: float  # on the monotonic clock


_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    return _current.get(None) or Trace(uuid.uuid4().hex, time.monotonic())


class TraceRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
        trace_id = given if _USABLE.fullmatch(given) else uuid.uuid4().hex.encode()
        _current.set(Trace(trace_id.decode(), time.monotonic()))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (_HEADER, trace_id)]
            await send(message)

        await self._app(scope, receive, send_with_id)
