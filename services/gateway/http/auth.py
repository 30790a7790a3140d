"""The API key check, and the error response in the shape that a path's clients understand."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fourstroke.gateway.http.streaming import json_response
from fourstroke.gateway.owners import current_owner, owner_of
from fourstroke.gateway.protocol.errors import ApiError

OPEN_PATHS = frozenset({"/health", "/ready", "/live", "/metrics"})
_KEY_NEEDED = "The API key is missing or wrong; send it as 'Authorization: Bearer' or as 'x-api-key'."
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def refuse(path: str, error: ApiError) -> Response:
    content = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return json_response(content, error.status, _HEADERS.get(error.status))


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._owners = {digest: owner_of(digest) for digest in (_digest(os.fsencode(key)) for key in keys)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            if owner := self._identify(Headers(scope=scope)):
                current_owner.set(owner)
            else:
                app = refuse(scope["path"], ApiError(_KEY_NEEDED, status=401, code="invalid_api_key"))
        await app(scope, receive, send)

    def _identify(self, headers: Headers) -> str | None:
        """If both headers hold a valid key, Authorization decides."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        owners = [
            owner
            for digest in (_digest(key.encode("latin-1")) for key in offered)
            for known, owner in self._owners.items()
            if hmac.compare_digest(digest, known)
        ]
        return owners[0] if owners else None


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so the time of a comparison does not even tell a key's."""
    return hashlib.sha256(key).digest()
