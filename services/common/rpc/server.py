"""The listening end of gRPC links: who may call, the health check, and serving a stream."""

import asyncio
import contextlib
import gc
import hmac
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import grpc
import uvloop
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fourstroke.common.errors import StartupError
from fourstroke.common.hosts import is_loopback, split_address
from fourstroke.common.rpc.identity import PROTOCOL, mismatch
from fourstroke.common.rpc.link import (
    IDENTITY_KEY,
    SECRET_KEY,
    M,
    Outbox,
    link_options,
    read_pem,
    secret_proof,
)
from fourstroke.common.settings import ServiceSettings
from fourstroke.common.watchdog import Watchdog
from fourstroke.v1.identity_pb2 import Identity

# A caller gives up on a silent server sooner than the reverse, because it may have another to turn to.
SERVER_OPTIONS = [*link_options(silence_ms=4000), ("grpc.so_reuseport", 0)]

LIVE = "live"  # the health check of this name says only that the process answers
Refusal = tuple[grpc.StatusCode, str]
AsyncContext = grpc.aio.ServicerContext[Any, Any]


class RpcServer:
    def __init__(self, service: str, settings: ServiceSettings) -> None:
        self._service = service
        self._settings = settings
        self._proof = secret_proof(settings)
        self._health = health.HealthServicer()
        self.identity = Identity(protocol=PROTOCOL)
        self._health.set(LIVE, health_pb2.HealthCheckResponse.SERVING)
        self.report(serving=False)

    def open(self, server: grpc.Server | grpc.aio.Server, address: str) -> None:
        """`address` is HOST:PORT or unix:PATH."""
        cert, key = self._settings.rpc_tls_cert, self._settings.rpc_tls_key
        if not _is_private(address) and not self._proof:
            raise StartupError(
                f"Other hosts could reach {address}: give every service the same --rpc-secret."
            )
        if bool(cert) != bool(key):
            raise StartupError("--rpc-tls-cert and --rpc-tls-key are needed together.")
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        try:
            if cert and key:
                server.add_secure_port(
                    address, grpc.ssl_server_credentials([(read_pem(key), read_pem(cert))])
                )
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            tls = ", or the TLS key does not fit the certificate" if cert else ""
            raise StartupError(
                f"Cannot listen on {address}: it is in use or not an address here{tls}."
            ) from None

    def report(self, serving: bool) -> None:
        """Set the standard health check's answer. It needs no secret, because probes cannot send one."""
        answers = health_pb2.HealthCheckResponse
        self._health.set("", answers.SERVING if serving else answers.NOT_SERVING)

    def refusal(self, context: grpc.ServicerContext | AsyncContext) -> Refusal | None:
        metadata: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
        if self._proof and not hmac.compare_digest(metadata.get(SECRET_KEY, b""), self._proof):
            return grpc.StatusCode.UNAUTHENTICATED, f"The {self._service} needs its own --rpc-secret."
        try:
            caller = Identity.FromString(metadata.get(IDENTITY_KEY, b""))
        except DecodeError:
            return grpc.StatusCode.INVALID_ARGUMENT, f"{IDENTITY_KEY} does not hold an Identity."
        problem = mismatch(self.identity, caller, f"the {self._service}", "The caller")
        return (grpc.StatusCode.FAILED_PRECONDITION, problem) if problem else None

    async def check(self, context: AsyncContext) -> None:
        if refusal := self.refusal(context):
            await context.abort(*refusal)


def _is_private(address: str) -> bool:
    return address.startswith("unix:") or is_loopback(split_address(address)[0])


async def answer(
    incoming: AsyncIterator[Any], handle: Callable[[Any], None], outbox: Outbox[M]
) -> AsyncIterator[M]:
    """The server's side of a stream: `handle` what arrives, and yield what the outbox collects."""

    async def read() -> None:
        try:
            async for message in incoming:
                if not outbox.closed:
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


def run_until_stopped(main: Coroutine[Any, Any, None], settings: ServiceSettings) -> None:
    """Run a service's event loop under its watchdog. SIGINT and SIGTERM cancel `main`."""

    async def supervise() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        watching = asyncio.create_task(Watchdog(settings.hang_timeout).watch_loop())
        with contextlib.suppress(asyncio.CancelledError):
            await task
        watching.cancel()

    gc.freeze()  # a full collection over all that was imported would pause every stream
    uvloop.run(supervise())
