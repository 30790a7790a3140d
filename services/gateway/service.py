"""The gateway as a process."""

import logging
import os
import signal
import socket
from types import FrameType

import uvicorn

from fourstroke.common.hosts import is_loopback
from fourstroke.common.open_files import raise_open_files_limit
from fourstroke.common.redis_client import MOST_CONNECTIONS
from fourstroke.common.watchdog import PET_SECONDS, Watchdog
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.app import build_app
from fourstroke.gateway.http.connections import MOST_SURPLUS, GuardedConnection
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.listener import BACKLOG, bound_socket, check_certificate, listen
from fourstroke.gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_OTHER_FILES = 128  # links to the other services and to Redis, and the model's files


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, watchdog: Watchdog) -> None:
        super().__init__(config)
        self._watchdog = watchdog

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets requests finish; Ctrl-C does not wait for them."""
        if sig == signal.SIGINT:
            self.config.timeout_graceful_shutdown = 0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._watchdog.pet(extra=self.config.timeout_graceful_shutdown or 0)  # uvicorn no longer calls `pet`
        await super().shutdown(sockets)


def _most_connections(settings: GatewaySettings) -> int:
    files = raise_open_files_limit()
    room = max(files - _OTHER_FILES - 3 * MOST_CONNECTIONS - MOST_SURPLUS, 1)
    if room < settings.max_connections:
        log.warning("The hard limit of %d open files leaves room for %d connections", files, room)
    return min(room, settings.max_connections)


def run(settings: GatewaySettings) -> None:
    """Serve until SIGINT or SIGTERM."""
    # Each request tokenizes on its own thread. In the library's shared pool a huge prompt would block all.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    watchdog = Watchdog(settings.hang_timeout)

    async def pet() -> None:
        watchdog.pet()

    check_certificate(settings)
    with bound_socket(settings) as listener:  # before the model's files load
        config = uvicorn.Config(
            build_app(Gateway(settings, ServedModel.load(settings)), is_loopback(listener.getsockname()[0])),
            loop="uvloop",
            http=GuardedConnection.with_limits(
                _most_connections(settings), settings.read_timeout, settings.send_timeout
            ),
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=settings.timeout_keep_alive,
            timeout_graceful_shutdown=settings.shutdown_timeout,
            callback_notify=pet,
            timeout_notify=PET_SECONDS,
        )
        server = _Server(config, watchdog)
        # uvicorn raises the signal again once it has stopped; with these handlers that is a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listen(listener, settings)
        log.info("Listening on %s port %d", settings.host, settings.port)
        server.run([listener])
