"""Runs a reply's jobs and writes it to one client, whole or as server-sent events."""

import asyncio
import logging
from abc import ABC, abstractmethod
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fourstroke.gateway.engine.client import EngineClient
from fourstroke.gateway.engine.jobs import OutputCollector, Rejected, Unavailable
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.v1.request_pb2 import Progress

log = logging.getLogger(__name__)

EVENT_STREAM = "text/event-stream"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold events back
]
_LARGE_REPLY_TOKENS = 2048
_DELTAS_PER_TURN = 256  # a slow reader's backlog is worked off in turns, so that other streams go on


def json_response(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dump_json(content), status, headers, media_type="application/json")


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), dump_json({"type": name, **fields}))


class ReplyWriter(ABC):
    """One wire format's way to write a reply. All methods but the last two give events for a stream."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def advance(self, choice: Choice, progress: Progress, events: list[ReplyEvent]) -> bytes:
        """`choice` has just absorbed the delta that holds `progress`."""

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...

    async def conclude(self) -> None:  # noqa: B027
        """Called once the reply is complete, before the client can know that."""


class ReplyResponse(Response):
    """The jobs live exactly as long as this response is being sent, so a disconnect aborts them."""

    def __init__(
        self, engine: EngineClient, writer: ReplyWriter, stream: bool, keep_alive_interval: float
    ) -> None:
        super().__init__()
        self._engine = engine
        self._writer = writer
        self._stream = stream
        self._interval = keep_alive_interval
        self._streaming = False
        self._unsent: list[bytes] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(scope, receive, send))
        watch = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answer, watch), return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except asyncio.CancelledError:  # only the server's shutdown cancels a response
            await self._fail(ApiError("The server is shutting down.", status=503), send)
        except ApiError as error:
            await self._fail(error, send)
        except Exception:
            log.exception("Cannot write reply %s", self._writer.reply.id)
            await self._fail(ApiError("The server failed to write its reply.", status=500), send)
        finally:
            answer.cancel()
            watch.cancel()

    async def _fail(self, error: ApiError, send: Send) -> None:
        if not self._streaming:
            raise error
        await self._flush(send, self._writer.failure(error))

    async def _flush(self, send: Send, last: bytes | None = None) -> None:
        body, self._unsent = b"".join([*self._unsent, last or b""]), []
        await send({"type": "http.response.body", "body": body, "more_body": last is None})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            outputs = await self._engine.start(self._writer.reply.jobs, self._writer.reply.id)
        except Unavailable as error:
            raise ApiError(str(error), status=503) from None
        except Rejected as error:
            raise ApiError(str(error)) from None
        try:
            if self._stream:
                await self._send_events(outputs, send)
            else:
                response = await self._collect(outputs)
                await response(scope, receive, send)
        finally:
            outputs.close()

    async def _collect(self, outputs: OutputCollector) -> Response:
        writer, choices = self._writer, self._writer.reply.choices
        while not outputs.exhausted:
            for count, (index, delta) in enumerate(await outputs.read(), 1):
                choices[index].absorb(delta)
                if count % _DELTAS_PER_TURN == 0:
                    await asyncio.sleep(0)
        await writer.conclude()
        if sum(len(choice.scores) + len(choice.prompt_scores) for choice in choices) > _LARGE_REPLY_TOKENS:
            return json_response(await asyncio.to_thread(writer.whole))
        return json_response(writer.whole())

    async def _send_events(self, outputs: OutputCollector, send: Send) -> None:
        writer, choices = self._writer, self._writer.reply.choices
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        self._unsent.append(writer.opening())
        due = monotonic() + self._interval
        while not outputs.exhausted:
            if monotonic() >= due and not any(self._unsent):
                self._unsent.append(writer.keep_alive())
            if any(self._unsent):
                await self._flush(send)
                due = monotonic() + self._interval
            for count, (index, delta) in enumerate(await outputs.read(max(due - monotonic(), 0.001)), 1):
                choice = choices[index]
                if chunk := writer.advance(choice, delta.progress, choice.absorb(delta)):
                    self._unsent.append(chunk)
                if count % _DELTAS_PER_TURN == 0:
                    await self._flush(send)
                    await asyncio.sleep(0)
        await writer.conclude()
        await self._flush(send, writer.closing())


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
