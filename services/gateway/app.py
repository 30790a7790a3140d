"""The HTTP application: the wire formats' routes behind the guards."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from fourstroke.gateway.api import admin, chat, completions, health, messages, metrics, responses, tokenize
from fourstroke.gateway.api.routing import describe_bodies
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.http.auth import RequireKey, refuse
from fourstroke.gateway.http.charging import ChargeMemory
from fourstroke.gateway.http.cross_site import RefuseForeignSites
from fourstroke.gateway.http.observing import ObserveRequests
from fourstroke.gateway.http.spans import SpanWriter
from fourstroke.gateway.memory import MemoryBudget
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json

FORMATS = (
    completions.routes,
    chat.routes,
    messages.routes,
    responses.routes,
    tokenize.routes,
    health.routes,
    metrics.routes,
    admin.routes,
)
_THREADS = 32  # more than there are cores, so that a few huge prompts hold up no small one


def build_app(gateway: Gateway, on_loopback: bool) -> ASGIApp:
    settings, keyring = gateway.settings, gateway.keyring
    spans = SpanWriter(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        async with gateway.engine.connected(), gateway.responses.connected(), gateway.quotas.connected():
            following = asyncio.create_task(keyring.follow_file())
            gc.freeze()  # a full collection over all that was imported would pause every stream
            yield
            following.cancel()
        if spans:
            spans.flush()

    app = FastAPI(
        title="fourstroke",
        version=version("fourstroke"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        exception_handlers={ApiError: _refuse, HTTPException: _refuse, Exception: _refuse},
    )
    app.state.gateway = gateway
    for routes in FORMATS:
        app.include_router(routes)
    describe_routes = app.openapi

    @cache
    def describe() -> Json:
        schemas = describe_bodies([shape for routes in FORMATS for shape in routes.shapes])
        description = describe_routes()
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return description

    app.openapi = describe  # type: ignore[method-assign]

    is_shared = bool(settings.api_keys_file) or len(settings.api_key) > 1
    app.add_middleware(ChargeMemory, MemoryBudget(settings.max_held_bytes, is_shared))
    if keyring.is_needed:
        app.add_middleware(RequireKey, keyring)
    if settings.allowed_origins:  # added later, so it runs earlier: a preflight request carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    if not keyring.is_needed:
        app.add_middleware(RefuseForeignSites, settings, on_loopback)
    known = [route for routes in (*FORMATS, app) for route in routes.routes if isinstance(route, Route)]
    # Outside the application, so that it sees the 500 of an unexpected error too.
    return ObserveRequests(
        app, known, spans, sends_id=settings.enable_request_id_headers, has_keys=keyring.is_needed
    )


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return refuse(path, error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {quote(path)}."
        response = refuse(path, ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    return refuse(path, ApiError("The server failed; its log has the cause.", status=500))
