"""The supervisor's questions to its children. They use bare sockets, to keep it small and quick."""

import contextlib
import socket
import ssl
from pathlib import Path

from fourstroke.cli.serve.settings import ServeSettings

_PATIENCE_SECONDS = 0.5


def reachable_host(settings: ServeSettings) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)


def gateway_is_ready(settings: ServeSettings) -> bool:
    place = (reachable_host(settings), settings.port)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(place, _PATIENCE_SECONDS))
        if settings.ssl_certfile:  # the certificate is for the gateway's public name, and no secret is sent
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = stack.enter_context(context.wrap_socket(connection))
        connection.sendall(b"GET /ready HTTP/1.0\r\n\r\n")
        return connection.recv(4096).startswith(b"HTTP/1.1 200")
    return False


def redis_answers(path: Path) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE_SECONDS)
        connection.connect(str(path))
        connection.sendall(b"PING\r\n")
        return connection.recv(64).startswith((b"+PONG", b"-LOADING"))
    return False
