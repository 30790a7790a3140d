"""The API key check, and the error response in the shape that a path's clients understand."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fourstroke.gateway.http.streaming import json_response
from fourstroke.gateway.owners import Tenant, current_tenant
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.tenants.keyring import Keyring
from fourstroke.gateway.tracing import current_trace

OPEN_PATHS = frozenset({"/health", "/ready", "/live", "/ping", "/load", "/version", "/metrics"})
_KEY_NEEDED = "The API key is missing or wrong; send it as 'Authorization: Bearer' or as 'x-api-key'."
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def refuse(path: str, error: ApiError) -> Response:
    current_trace().refusal = error.message
    content = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return json_response(content, error.status, _HEADERS.get(error.status))


class RequireKey:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            if tenant := self._identify(Headers(scope=scope)):
                current_tenant.set(tenant)
                current_trace().tenant = tenant.name
            else:
                app = refuse(scope["path"], ApiError(_KEY_NEEDED, status=401, code="invalid_api_key"))
        await app(scope, receive, send)

    def _identify(self, headers: Headers) -> Tenant | None:
        """If both headers hold a valid key, Authorization decides."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return next(filter(None, (self._keyring.find(key.encode("latin-1")) for key in offered if key)), None)
