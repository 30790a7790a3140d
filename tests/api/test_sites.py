"""What a web page can do with a server that has no key."""

import json
import socket

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from fourstroke.cli.main import read_settings
from fourstroke.gateway.http.cross_site import RefuseForeignSites
from tests.api.client import CHAT, HI, MESSAGES


def status(flags="", on_loopback=True, host="127.0.0.1:8000", origin=None):
    settings = read_settings(["gateway", *flags.split()], {}).settings
    headers = {"Host": host} | ({} if origin is None else {"Origin": origin})
    return (
        TestClient(RefuseForeignSites(Response(), settings, on_loopback))
        .post("/", headers=headers)
        .status_code
    )


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": "https://evil.example"}, "--allowed-origins"),
        ({"Host": "evil.example"}, "--allowed-hosts"),
    ],
)
def test_every_route_and_method_refuses_a_foreign_site(toy, headers, flag):
    for path in (*toy.get("/openapi.json").json()["paths"], "/openapi.json", "/absent"):
        for method in ("GET", "POST", "DELETE", "OPTIONS"):
            reply = toy.request(method, path, headers=headers | {"Access-Control-Request-Method": "POST"})
            assert reply.status_code == 403 and flag in reply.json()["error"]["message"]
            assert "access-control-allow-origin" not in reply.headers
    assert toy.post(MESSAGES, headers=headers).json()["error"]["type"] == "permission_error"


def test_clients_that_are_no_page_are_served(toy):
    body = json.dumps({"messages": HI, "max_tokens": 1})
    for headers in ({}, {"Content-Type": "application/x-www-form-urlencoded"}):
        assert toy.post(CHAT, content=body, headers=headers).status_code == 200
    with socket.create_connection(("127.0.0.1", toy.server.port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.0\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_with_a_key_neither_header_matters(guarded):
    headers = {"Origin": "https://other.example", "Host": "proxy.example"}
    assert guarded.get("/v1/models", headers=headers).status_code == 200


def test_on_loopback_only_this_machine_s_names_are_hosts():
    ours = [
        "localhost",
        "LocalHost:1",
        "localhost.",
        "a.localhost",
        "127.0.0.2:80",
        "0.0.0.0:8000",
        "[::1]:80",
    ]
    ours += ["[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]"]
    foreign = [
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "evillocalhost",
        "10.0.0.1",
        "[2001:db8::1]",
    ]
    foreign += [
        "evil.example@localhost",
        "localhost:80@evil.example",
        "evil.example/.localhost",
        "[::1",
        ":80",
    ]
    assert [host for host in ours + foreign if status(host=host) == 200] == ours


@pytest.mark.parametrize("on_loopback", [True, False])
def test_only_the_server_s_own_origin_is_not_foreign(on_loopback):
    ours = ["http://127.0.0.1:8000", "http://localhost:8000", "http://[::1]:8000"]
    foreign = ["null", "", "file://", "http://localhost:3000", "http://localhost", "http://evil.example:8000"]
    foreign += ["http://127.0.0.1:8000.evil.example", "chrome-extension://localhost:8000"]
    assert [each for each in ours + foreign if status("", on_loopback, origin=each) == 200] == ours


@pytest.mark.parametrize(
    ("flags", "on_loopback", "host", "origin", "expected"),
    [
        ("--allowed-hosts a.example B.example:443", True, "b.example", None, 200),
        ("--allowed-hosts a.example", True, "a.example:8443", "https://a.example:8443", 200),
        ("--allowed-hosts a.example", True, "b.a.example", None, 403),
        ("--allowed-hosts a.example", True, "localhost", None, 200),
        ("--allowed-hosts *", True, "a.example", None, 200),
        ("--allowed-hosts *", True, "evil.example", "http://evil.example", 403),
        ("--host mine", True, "mine:8000", None, 200),
        ("", False, "gpu-box:8000", None, 200),
        ("", False, "evil.example:8000", "http://evil.example:8000", 403),
        ("--allowed-hosts gateway", False, "172.18.0.5:8000", None, 200),
        ("--allowed-hosts gateway", False, "evil.example", None, 403),
        ("--allowed-origins https://App.example/,null", True, "localhost", "https://app.example", 200),
        ("--allowed-origins https://app.example", True, "localhost", "http://app.example", 403),
        ("--allowed-origins *", True, "localhost", "null", 200),
        ("--allowed-origins *", True, "evil.example", "http://evil.example", 403),
    ],
)
def test_what_the_flags_allow(flags, on_loopback, host, origin, expected):
    assert status(flags, on_loopback, host, origin) == expected
