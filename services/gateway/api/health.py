"""The probes, the version and load, and the list of models."""

import time
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import Request, Response

from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.http.streaming import json_response
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json

routes = Routes()

_STARTED = int(time.time())
_VERSION = version("fourstroke")


@routes.get("/health")
@routes.get("/ready")
@routes.get("/ping")
@routes.post("/ping")
async def ready(request: Request) -> Response:
    """200 if a request would be served now, else 503 with the reason."""
    if obstacle := Gateway.of(request).engine.obstacle:
        raise ApiError(obstacle, status=503)
    return Response()


@routes.get("/live")
async def live() -> Response:
    """200 while this gateway runs."""
    return Response()


@routes.get("/version")
async def show_version() -> Response:
    return json_response({"version": _VERSION})


@routes.get("/load")
async def show_load(request: Request) -> Response:
    """How many API calls this gateway is generating for."""
    return json_response({"server_load": Gateway.of(request).engine.open_calls})


@routes.get("/v1/models")
async def list_models(request: Request) -> Response:
    gateway = Gateway.of(request)
    names = gateway.model.names
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return json_response({"object": "list", "data": [_card(gateway, name) for name in names], **page})


@routes.get("/v1/models/{name:path}")
async def show_model(request: Request, name: str) -> Response:
    gateway = Gateway.of(request)
    return json_response(_card(gateway, gateway.model.resolve(name)))


def _card(gateway: Gateway, name: str) -> Json:
    """With OpenAI's fields and Anthropic's, since both SDKs ask at this path."""
    context = gateway.engine.max_model_len
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "fourstroke",
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(_STARTED, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
