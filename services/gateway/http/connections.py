"""Limits on connections, which hold before a request reaches the application or shows a key."""

import asyncio
import math
from typing import Any, ClassVar

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from fourstroke.gateway.http.auth import OPEN_PATHS, refuse
from fourstroke.gateway.http.observing import NO_ROUTE, OTHER_METHOD, REPLIES, log_refusal
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import dump_json
from fourstroke.gateway.tracing import Trace

MOST_HEAD_BYTES = 64 << 10
MOST_SURPLUS = 128  # connections past the limit, which stay just long enough for a probe or a refusal
_CLOSE = b"connection", b"close"


class GuardedConnection(HttpToolsProtocol):
    """`with_limits` makes the class that one server uses."""

    most_connections: ClassVar[int]
    read_timeout: ClassVar[float]
    send_timeout: ClassVar[float]
    surplus: ClassVar[dict["GuardedConnection", None]]  # oldest first

    @classmethod
    def with_limits(
        cls, most_connections: int, read_timeout: float, send_timeout: float
    ) -> type["GuardedConnection"]:
        timeouts = {"read_timeout": read_timeout, "send_timeout": send_timeout}
        return type(cls.__name__, (cls,), {"most_connections": most_connections, "surplus": {}, **timeouts})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._unparsed_bytes = 0  # in the reads since the last that ended a head or held some body
        self._has_progressed = self._is_oversized = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_bytes()
        if len(self.connections) - len(self.surplus) > self.most_connections:
            self.app = _OnlyProbes(self.app, self.most_connections)
            self.surplus[self] = None
            if len(self.surplus) > MOST_SURPLUS:
                oldest = next(iter(self.surplus))
                del self.surplus[oldest]
                self.connections.discard(oldest)
                oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_nothing()
        self.surplus.pop(self, None)
        if self._send_timer:
            self._send_timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(unread=math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._send_timer:
            self._send_timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._has_progressed = False
        self._expect_bytes(renew=False)  # empty lines between requests stop uvicorn's own timer
        super().data_received(data)
        self._unparsed_bytes = 0 if self._has_progressed else self._unparsed_bytes + len(data)
        if self._unparsed_bytes > MOST_HEAD_BYTES:
            self._refuse_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_bytes(renew=False)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MOST_HEAD_BYTES:
            self._is_oversized = True
            raise OverflowError  # the parser stops, and `send_400_response` is called
        self._has_progressed = True
        self._expect_bytes()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._has_progressed = True
        self._expect_bytes()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._has_progressed = True
        if not self.cycle.response_complete:  # else it was refused early, and no other timer runs
            self._expect_nothing()
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        if self._is_oversized:
            self._refuse_head()
        else:
            _note_refusal(400, "The request is not valid HTTP.")
            super().send_400_response(msg)

    def _expect_reading(self, unread: float) -> None:
        if (still_unread := self.transport.get_write_buffer_size()) < unread:
            self._send_timer = self.loop.call_later(self.send_timeout, self._expect_reading, still_unread)
        else:
            self.transport.abort()

    def _refuse_head(self) -> None:
        self._end(431, f"The request's URL and headers are over the limit of {MOST_HEAD_BYTES:,} bytes.")

    def _expect_bytes(self, renew: bool = True) -> None:
        if renew or self._timer is None:
            self._deadline = self.loop.time() + self.read_timeout
        if self._timer is None:
            self._timer = self.loop.call_at(self._deadline, self._check_deadline)

    def _expect_nothing(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check_deadline(self) -> None:
        self._timer = None
        is_answering = (
            self.cycle is not None and not self.cycle.response_complete and not self.cycle.more_body
        )
        if self.flow.read_paused or is_answering:  # it is not the client that is late
            self._expect_bytes()
        elif self.loop.time() < self._deadline:
            self._timer = self.loop.call_at(self._deadline, self._check_deadline)
        else:
            self._end(408, f"The request did not arrive within --read-timeout, {self.read_timeout:g} s.")

    def _end(self, status: int, message: str) -> None:
        is_mid_response = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not (self.transport.is_closing() or is_mid_response):
            _note_refusal(status, message)
            body = dump_json(ApiError(message, status=status).for_openai())
            headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + headers % len(body) + body)
        self.transport.close()


class _OnlyProbes:
    def __init__(self, app: ASGIApp, most_connections: int) -> None:
        self._app = app
        self._error = ApiError(
            f"The gateway has its limit of {most_connections:,} connections (--max-connections); try again.",
            status=503,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Any) -> None:
            await send(message | {"headers": [*message.get("headers", ()), _CLOSE]})

        app = self._app
        if scope["path"] not in OPEN_PATHS:
            _note_refusal(self._error.status, self._error.message)
            app = refuse(scope["path"], self._error)
        await app(scope, receive, send_and_close)


def _note_refusal(status: int, reason: str) -> None:
    REPLIES.labels(NO_ROUTE, OTHER_METHOD, status).inc()
    log_refusal(Trace(), "a connection", status, reason)
