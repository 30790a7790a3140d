"""gRPC plumbing: servers, and long-lived streams that batch their messages and reconnect."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from fourstroke.common.errors import StartupError

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

RETRY_SECONDS = 0.1
_MESSAGE_LIMITS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", 1 << 30)]
SERVER_OPTIONS = [*_MESSAGE_LIMITS, ("grpc.so_reuseport", 0)]
_CHANNEL_OPTIONS = [
    *_MESSAGE_LIMITS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit an old one's back-off
]


def listen(server: grpc.Server | grpc.aio.Server, address: str) -> None:
    """`address` is HOST:PORT or unix:PATH."""
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}: it is in use, or not an address here.") from None


async def stay_connected(address: str, session: Callable[[grpc.aio.Channel], Awaitable[None]]) -> None:
    """Run `session` on a fresh channel, again and again: whenever it ends or its peer is lost."""
    while True:
        async with grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
            try:
                await session(channel)
            except grpc.aio.AioRpcError as error:
                log.debug("No link to %s: %s", address, error.details())
        await asyncio.sleep(RETRY_SECONDS)


class Outbox(Generic[M]):
    """The next message of a stream. All that is added while one is being sent travels together."""

    def __init__(self, message_class: type[M]) -> None:
        self._message_class = message_class
        self._message = message_class()
        self._filled = asyncio.Event()
        self._closed = False

    @property
    def next(self) -> M:
        """Fill this in without awaiting in between."""
        self._filled.set()
        return self._message

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    async def messages(self) -> AsyncIterator[M]:
        while await self._filled.wait() and not self._closed:
            self._filled.clear()
            message, self._message = self._message, self._message_class()
            yield message


async def answer(
    incoming: AsyncIterator[Any], handle: Callable[[Any], None], outbox: Outbox[M]
) -> AsyncIterator[M]:
    """The server's side of a stream: `handle` what arrives, and yield what the outbox collects."""

    async def read() -> None:
        try:
            async for message in incoming:
                handle(message)
        finally:
            outbox.close()

    reader = asyncio.create_task(read())
    try:
        async for message in outbox.messages():
            yield message
        if reader.done():
            reader.result()
    finally:
        reader.cancel()
