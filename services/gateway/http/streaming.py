"""Runs a reply's jobs and writes it to one client, whole or as server-sent events."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fourstroke.gateway.engine.client import EngineClient
from fourstroke.gateway.engine.jobs import OutputCollector, Rejected, Unavailable
from fourstroke.gateway.engine.reply import Choice, Reply, ReplyEvent
from fourstroke.gateway.engine.reply_size import ReplySize
from fourstroke.gateway.owners import current_tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json, dump_json
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.gateway.tenants.quotas import Lease, Quotas
from fourstroke.gateway.tracing import current_trace
from fourstroke.v1.request_pb2 import Progress

log = logging.getLogger(__name__)

EVENT_STREAM = "text/event-stream"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold events back
]
_JSON_HEADERS = [(b"content-type", b"application/json")]
_LARGE_REPLY_TOKENS = 2048
_SENT_TOGETHER = 256 << 10  # bytes; what is sent stays in memory until the client has read it
_DELTAS_PER_TURN = 256  # a slow reader's backlog is worked off in turns, so that other streams go on


def json_response(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dump_json(content), status, headers, media_type="application/json")


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), dump_json({"type": name, **fields}))


class ReplyWriter(ABC):
    """One wire format's way to write a reply. The methods before `whole` give events for a stream."""

    repeats_prompt = False  # then a choice's first event may be large
    closes_with_whole = False  # then so may the last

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

    def whole_in_pieces(self) -> Iterator[bytes]:
        """A large reply is sent as it is written, so that only one piece is in memory."""
        yield dump_json(self.whole())

    async def conclude(self) -> None:  # noqa: B027
        """Called once the reply is complete, before the client can know that."""


class ReplyResponse(Response):
    """The jobs live exactly as long as this response is being sent, so a disconnect aborts them."""

    def __init__(
        self,
        engine: EngineClient,
        quotas: Quotas,
        settings: GatewaySettings,
        writer: ReplyWriter,
        stream: bool,
    ) -> None:
        super().__init__()
        self._engine = engine
        self._quotas = quotas
        self._writer = writer
        self._stream = stream
        self._interval = settings.keep_alive_interval
        self._size = ReplySize(
            writer.reply.jobs, settings.max_reply_bytes, not stream or writer.closes_with_whole
        )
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
        current_trace().refusal = error.message
        await self._flush(send, self._writer.failure(error))

    async def _flush(self, send: Send, last: bytes | None = None) -> None:
        body, self._unsent = b"".join([*self._unsent, last or b""]), []
        await send({"type": "http.response.body", "body": body, "more_body": last is None})

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._writer.reply
        prompts = zip(reply.jobs[:: reply.n], reply.choices[:: reply.n], strict=True)
        prompt_tokens = sum(len(choice.prompt) for job, choice in prompts if job.script is None)
        with closing(await self._quotas.admit(current_tenant.get(), prompt_tokens)) as lease:
            with closing(await self._start(lease)) as outputs:
                await (self._send_events(outputs, send) if self._stream else self._collect(outputs))
            await self._quotas.settle(lease)
        await self._writer.conclude()
        if self._stream:
            is_large = self._writer.closes_with_whole and self._is_large
            last = await asyncio.to_thread(self._writer.closing) if is_large else self._writer.closing()
            await self._flush(send, last)
        elif self._is_large:
            await self._send_in_pieces(send)
        else:
            await json_response(self._writer.whole())(scope, receive, send)

    async def _start(self, lease: Lease) -> OutputCollector:
        try:
            return await self._engine.start(self._writer.reply.jobs, self._writer.reply.id, lease)
        except Unavailable as error:
            raise ApiError(str(error), status=503) from None
        except Rejected as error:
            raise ApiError(str(error)) from None

    @property
    def _is_large(self) -> bool:
        repeats = self._writer.repeats_prompt
        counts = (len(each.scores) + repeats * len(each.prompt) for each in self._writer.reply.choices)
        return sum(counts) > _LARGE_REPLY_TOKENS or self._writer.reply.usage.output > 64 * _LARGE_REPLY_TOKENS

    async def _collect(self, outputs: OutputCollector) -> None:
        choices = self._writer.reply.choices
        while not outputs.exhausted:
            for count, (index, delta) in enumerate(await outputs.read(), 1):
                self._size.add(delta.progress)
                choices[index].absorb(delta)
                if count % _DELTAS_PER_TURN == 0:
                    await asyncio.sleep(0)

    async def _send_in_pieces(self, send: Send) -> None:
        pieces = self._writer.whole_in_pieces()
        piece = await asyncio.to_thread(next, pieces, b"")  # while a failure can still get its status
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        while piece:
            for start in range(0, len(piece), _SENT_TOGETHER):
                self._unsent.append(piece[start : start + _SENT_TOGETHER])
                await self._flush(send)
            piece = await asyncio.to_thread(next, pieces, b"")
        await self._flush(send, b"")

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
                choice, progress = choices[index], delta.progress
                self._size.add(progress)
                events = choice.absorb(delta)
                if writer.repeats_prompt and choice.deltas == 1:
                    chunk = await asyncio.to_thread(writer.advance, choice, progress, events)
                else:
                    chunk = writer.advance(choice, progress, events)
                if chunk:
                    self._unsent.append(chunk)
                if count % _DELTAS_PER_TURN == 0 or len(chunk) > _SENT_TOGETHER:
                    await self._flush(send)
                    await asyncio.sleep(0)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
