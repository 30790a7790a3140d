"""The gateway as a process."""

import logging
import os
import signal
import socket

import uvicorn

from fourstroke.common.errors import StartupError
from fourstroke.gateway.app import build_app
from fourstroke.gateway.gateway import Gateway
from fourstroke.gateway.model import ServedModel
from fourstroke.gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_BACKLOG = 4096
_IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first


def run(settings: GatewaySettings) -> None:
    """Serve until SIGINT or SIGTERM."""
    # Each request tokenizes on its own thread. In the library's shared pool a huge prompt would block all.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with _bind(settings.host, settings.port) as listener:
        config = uvicorn.Config(
            build_app(Gateway(settings, ServedModel.load(settings))),
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has stopped; with these handlers that is a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        log.info("Listening on %s port %d", settings.host, settings.port)
        server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the model's files are loaded, so that a busy port is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause.lower()}. Choose another with --host or --port."
        ) from None
