"""Connections that say too much, too little or are too many, against a real uvicorn."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import threading
import time

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response

from fourstroke.gateway.http.connections import MOST_HEAD_BYTES, MOST_SURPLUS, GuardedConnection
from tests.support.server import eventually

TIMEOUT = 0.3
LARGE = 32 << 20  # more than a socket's buffers hold
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


async def echo_length(scope, receive, send):
    body = await Request(scope, receive).body()
    if scope["path"] == "/large":
        await Response(bytes(LARGE))(scope, receive, send)
        return
    await asyncio.sleep(2 * TIMEOUT if scope["path"] == "/slow" else 0)
    await Response(str(len(body)))(scope, receive, send)


@contextlib.contextmanager
def serving(most_connections=100, read_timeout=60, send_timeout=60):
    http = GuardedConnection.with_limits(most_connections, read_timeout, send_timeout)
    server = uvicorn.Server(uvicorn.Config(echo_length, http=http, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, contextlib.ExitStack() as stack:
        thread = threading.Thread(target=server.run, args=[[listener]])
        address = listener.getsockname()
        thread.start()

        def connect(sent=b""):
            connection = stack.enter_context(socket.create_connection(address, 30))
            with contextlib.suppress(ConnectionError):
                connection.sendall(sent)
            return connection

        connect.open = lambda: len(server.server_state.connections)
        try:
            yield connect
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def reply(connection):
    with connection.makefile("rb") as lines:
        status = int(lines.readline().split()[1])
        headers = dict(line.decode().strip().split(": ", 1) for line in iter(lines.readline, b"\r\n"))
        return status, lines.read(int(headers["content-length"]))


def get(path, value=b"x"):
    return b"GET %s HTTP/1.1\r\nHost: %s\r\n\r\n" % (path, value)


def test_a_head_has_a_limit_and_a_body_does_not_count():
    with serving() as connect:
        assert reply(connect(get(b"/", b"x" * (MOST_HEAD_BYTES - 5)))) == (200, b"0")
        assert reply(connect(CHUNKED + b"1\r\nx\r\n" * 50_000 + b"0\r\n\r\n")) == (200, b"50000")
        status, body = reply(connect(get(b"/", b"x" * (MOST_HEAD_BYTES - 4))))
        assert status == 431 and "65,536 bytes" in json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    "opening", [b"GET /", b"GET / HTTP/1.1\r\nName: ", CHUNKED + b"0\r\nTrailer: ", CHUNKED + b"1;name="]
)
def test_nothing_that_is_not_body_goes_on_for_ever(opening):
    with serving() as connect, pytest.raises(ConnectionError):
        connect(opening).sendall(b"x" * (64 << 20))


def test_a_client_that_stalls_is_cut_off_and_a_slow_answer_is_not():
    with serving(read_timeout=TIMEOUT) as connect:
        stalled = [connect(sent) for sent in (b"", b"GET / HT", CHUNKED + b"5\r\nab")]
        served = connect(get(b"/slow") + b"\r\n")
        assert reply(served) == (200, b"0")
        served.sendall(b"\r\n")
        for connection in (*stalled, served):
            assert reply(connection)[0] == 408 and connection.recv(1) == b""


def test_a_client_that_never_reads_is_cut_off():
    with serving(send_timeout=TIMEOUT) as connect:
        reader = connect(get(b"/large"))
        assert reply(reader) == (200, bytes(LARGE))
        deaf = connect(get(b"/large"))
        assert deaf.recv(1)
        eventually(lambda: connect.open() == 1)
        reader.sendall(get(b"/"))
        assert reply(reader) == (200, b"0")


def test_a_head_may_not_trickle():
    with serving(read_timeout=TIMEOUT) as connect, pytest.raises(ConnectionError):
        connection = connect(b"GET / HTTP/1.1\r\nName: ")
        for _ in range(1000):
            connection.sendall(b"x")
            time.sleep(TIMEOUT / 10)


def test_past_the_limit_only_probes_are_served_and_few_files_are_held():
    with serving(most_connections=3) as connect:
        admitted = [connect() for _ in range(3)]
        for _ in range(2 * MOST_SURPLUS):
            connect()
        status, body = reply(connect(get(b"/v1/models")))
        assert status == 503 and "limit of 3 connections" in json.loads(body)["error"]["message"]
        probe = connect(get(b"/live"))
        assert reply(probe)[0] == 200 and probe.recv(1) == b""
        eventually(lambda: connect.open() < 3 + MOST_SURPLUS)
        before = connect.open()
        admitted[0].sendall(get(b"/v1/models"))
        assert reply(admitted[0])[0] == 200
        admitted[0].close()
        eventually(lambda: connect.open() < before)
        assert reply(connect(get(b"/v1/models")))[0] == 200


def test_a_command_raises_its_limit_on_open_files():
    script = (
        "import atexit, resource; from fourstroke.cli.main import main; files = resource.RLIMIT_NOFILE;"
        "resource.setrlimit(files, (256, 1000)); atexit.register(lambda: print(resource.getrlimit(files)));"
        "main(['plan', '/absent'])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"(1000, 1000)\n"
