"""The gateway's port is bound first and listened on later, so that a busy one is reported at once."""

import contextlib
import socket
from collections.abc import Iterator

from fourstroke.common.errors import StartupError
from fourstroke.gateway.settings import GatewaySettings

BACKLOG = 4096


@contextlib.contextmanager
def bound_socket(settings: GatewaySettings) -> Iterator[socket.socket]:
    with _explaining(settings):
        listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    with listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explaining(settings):
            listener.bind((settings.host, settings.port))
        yield listener


def listen(listener: socket.socket, settings: GatewaySettings) -> None:
    with _explaining(settings):
        listener.listen(BACKLOG)


@contextlib.contextmanager
def _explaining(settings: GatewaySettings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f"{settings.host} port {settings.port}"
        raise StartupError(
            f"Cannot listen on {place}: {error.strerror}. Choose another with --host or --port."
        ) from None
