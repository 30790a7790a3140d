"""Keeps web pages away from a server that has no key.

A browser sends a page's POST to any address without asking, but names the page in `Origin`. A page can also
point its own name at this machine, and then read the answers; that name arrives in `Host`.
"""

import re
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fourstroke.common.hosts import ip_address, is_loopback
from fourstroke.gateway.http.auth import refuse
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.settings import GatewaySettings

_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+?)\.?(?::(\d*))?")


class _Site(NamedTuple):
    host: str  # empty if the text was no HOST[:PORT]
    port: str

    @classmethod
    def read(cls, authority: str) -> "_Site":
        match = _AUTHORITY.fullmatch(authority.lower())
        return cls(match[1], match[2] or "") if match else cls("", "")

    @property
    def is_local(self) -> bool:
        """No DNS server has a say in where these lead."""
        return is_loopback(self.host) or self.host.endswith(".localhost") or self.host in ("0.0.0.0", "[::]")


class RefuseForeignSites:
    def __init__(self, app: ASGIApp, settings: GatewaySettings, on_loopback: bool) -> None:
        self._app = app
        self._origins = settings.allowed_origins
        self._hosts = {_Site.read(host).host for host in (settings.host, *settings.allowed_hosts)} - {""}
        self._on_loopback = on_loopback
        # Beyond loopback the server's names are unknown, unless the operator lists them.
        self._checks_host = (
            on_loopback or bool(settings.allowed_hosts)
        ) and "*" not in settings.allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (error := self._objection(Headers(scope=scope))):
            app = refuse(scope["path"], error)
        await app(scope, receive, send)

    def _objection(self, headers: Headers) -> ApiError | None:
        for host in headers.getlist("host") if self._checks_host else ():
            if host and not self._is_ours(_Site.read(host)):
                return _forbidden("Host", host, "--allowed-hosts")
        for origin in headers.getlist("origin"):
            is_allowed = "*" in self._origins or origin in self._origins
            if not is_allowed and not self._is_own_page(origin, _Site.read(headers.get("host", ""))):
                return _forbidden("Origin", origin, "--allowed-origins")
        return None

    def _is_ours(self, site: _Site) -> bool:
        """A page cannot move an address as it can a name, and probes and Prometheus call by address."""
        by_address = not self._on_loopback and ip_address(site.host) is not None
        return site.is_local or site.host in self._hosts or by_address

    def _is_own_page(self, origin: str, asked: _Site) -> bool:
        scheme, _, authority = origin.partition("://")
        page = _Site.read(authority)
        is_same = page == asked or (page.is_local and asked.is_local and page.port == asked.port)
        return scheme in ("http", "https") and is_same and self._is_ours(asked)


def _forbidden(header: str, value: str, flag: str) -> ApiError:
    return ApiError(
        f"This server has no API key, so it refuses the {header} {quote(value)}. "
        f"Start it with --api-key, or name that {header.lower()} in {flag}.",
        status=403,
        code=f"{header.lower()}_not_allowed",
    )
