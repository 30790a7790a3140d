"""The gateway's port is bound first and listened on later, so that a busy one is reported at once."""

import contextlib
import socket
import ssl
from collections.abc import Iterator

from fourstroke.common.errors import StartupError
from fourstroke.common.rpc.link import read_pem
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


def check_certificate(settings: GatewaySettings) -> None:
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if not certificate:
        if key:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        return
    for path in filter(None, (certificate, key)):
        read_pem(path, "--ssl")
    try:
        # Without a password, OpenSSL would ask the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise StartupError(
            f"{key or certificate} does not hold the unencrypted key of the certificate in {certificate}; "
            "check --ssl-certfile and --ssl-keyfile."
        ) from None


@contextlib.contextmanager
def _explaining(settings: GatewaySettings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f"{settings.host} port {settings.port}"
        raise StartupError(
            f"Cannot listen on {place}: {error.strerror}. Choose another with --host or --port."
        ) from None
