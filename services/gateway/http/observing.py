"""Gives each request its id, and counts, logs and traces its reply."""

import re
from collections.abc import Sequence

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fourstroke.common.logs import log_request
from fourstroke.common.metrics import REGISTRY
from fourstroke.gateway.http.auth import OPEN_PATHS
from fourstroke.gateway.http.spans import SpanWriter
from fourstroke.gateway.owners import EVERYONE
from fourstroke.gateway.tenants.usage import TENANT_REQUESTS
from fourstroke.gateway.tracing import Trace, begin_trace

NO_ROUTE, OTHER_METHOD = "none", "other"
CLIENT_LEFT = 499  # nginx's status for a client that did not wait for one
REPLIES = Counter(
    "fourstroke_http_requests",
    "Replies, refusals included.",
    ["handler", "method", "status"],
    registry=REGISTRY,
)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_ID_HEADERS = "x-request-id", "request-id"  # OpenAI's SDK reads the first, and Anthropic's the second
_QUOTED = re.compile(r"""(?<!\w)['"`](.*['"`](?!\w)|.*)""")


class ObserveRequests:
    def __init__(
        self,
        app: ASGIApp,
        routes: Sequence[Route],
        spans: SpanWriter | None,
        *,
        sends_id: bool,
        has_keys: bool,
    ) -> None:
        self._app = app
        self._routes = routes
        self._spans = spans
        self._id_headers = _ID_HEADERS if sends_id else ()
        self._has_keys = has_keys
        for route in routes:
            if "POST" in (route.methods or ()) and route.path.startswith("/v1/"):
                for status in (200, 400, 401, 413, 429, 500, 503):
                    REPLIES.labels(route.path, "POST", status)  # a rate needs the zero before the first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        trace = begin_trace(headers.get("user-agent", ""))
        trace.adopt(headers.get("x-request-id", ""))
        trace.tenant = None if self._has_keys else EVERYONE.name
        handler = next((each.path for each in self._routes if each.path_regex.match(scope["path"])), NO_ROUTE)
        method = scope["method"] if scope["method"] in _METHODS else OTHER_METHOD
        status = CLIENT_LEFT

        async def send_observed(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                _count(trace, handler, method, status)
                added = {**dict.fromkeys(self._id_headers, trace.id), **trace.headers}
                encoded = [(name.encode(), value.encode()) for name, value in added.items()]
                message["headers"] = [*message.get("headers", ()), *encoded]
            await send(message)

        try:
            await self._app(scope, receive, send_observed)
        finally:
            if status == CLIENT_LEFT:
                _count(trace, handler, method, status)
            if handler not in OPEN_PATHS:
                reason = without_quotations(trace.refusal)
                if reason:
                    log_refusal(trace, f"{method} {handler}", status, reason)
                if self._spans:
                    self._spans.write(trace, headers, method, handler, status, reason)


def without_quotations(message: str) -> str:
    """A refusal may quote what the client sent, which no log or trace must hold."""
    line = _QUOTED.sub("'...'", message[:1000].partition("\n")[0])[:300]
    return "".join(filter(str.isprintable, line))


def log_refusal(trace: Trace, what: str, status: int, reason: str) -> None:
    outcome = f"Refused {what} with {status}" if status >= 400 else f"Broke off {what}"
    log_request(trace.id, "%s%s: %s", outcome, f" for {trace.tenant}" if trace.tenant else "", reason)


def _count(trace: Trace, handler: str, method: str, status: int) -> None:
    REPLIES.labels(handler, method, status).inc()
    if trace.tenant and method == "POST" and handler not in OPEN_PATHS:
        TENANT_REQUESTS.labels(trace.tenant, status).inc()
