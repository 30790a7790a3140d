"""What both ends of a gRPC link share: options, credentials, and streams that batch their messages."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Generic, TypeVar

from google.protobuf.message import Message

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ServiceSettings, read_secret

M = TypeVar("M", bound=Message)

SECRET_KEY = "fourstroke-secret-bin"
IDENTITY_KEY = "fourstroke-identity-bin"
MOST_JOINED_BYTES = 4 << 20  # reading a message takes several times its size, while all its requests wait


def link_options(silence_ms: int) -> list[tuple[str, int]]:
    """Pings find a suspended or cut-off peer. gRPC's own threads answer them, however busy Python is."""
    return [
        ("grpc.max_send_message_length", -1),
        ("grpc.max_receive_message_length", 1 << 30),
        ("grpc.keepalive_time_ms", 500),
        ("grpc.keepalive_timeout_ms", silence_ms),
        ("grpc.http2.ping_timeout_ms", silence_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def secret_proof(settings: ServiceSettings) -> bytes:
    secret = settings.rpc_secret or (settings.rpc_secret_file and read_secret(settings.rpc_secret_file))
    return hashlib.sha256(secret.encode()).digest() if secret else b""


def read_pem(path: str, flags: str = "--rpc-tls") -> bytes:
    if "-----BEGIN " in path:  # it may be a private key, which no message must quote
        raise StartupError(f"The {flags} flags take the path of a PEM file, not its text.")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if b"-----BEGIN " not in content:
        raise StartupError(f"{path} is not a PEM file.")
    return content


class Outbox(Generic[M]):
    """The next message of a stream. All that is added while one is being sent travels together."""

    def __init__(self, message_class: type[M]) -> None:
        self._message_class = message_class
        self._message = message_class()
        self._bytes = 0  # that callers have announced for it
        self._sealed: deque[M] = deque()
        self._filled = asyncio.Event()
        self.closed = False

    @property
    def next(self) -> M:
        """Fill this in without awaiting in between."""
        self._filled.set()
        return self._message

    def with_room(self, size: int) -> M:
        """Like `next`, for a part that may be large."""
        if self._bytes and self._bytes + size > MOST_JOINED_BYTES:
            self._seal()
        self._bytes += size
        return self.next

    def flush(self) -> None:
        """Send the next message even if it is empty."""
        self._filled.set()

    def close(self) -> None:
        self.closed = True
        self._filled.set()

    async def messages(self) -> AsyncIterator[M]:
        while await self._filled.wait() and not self.closed:
            if not self._sealed:
                self._filled.clear()
                self._seal()
            yield self._sealed.popleft()

    def _seal(self) -> None:
        self._sealed.append(self._message)
        self._message, self._bytes = self._message_class(), 0
