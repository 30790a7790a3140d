"""Declares routes whose bodies the gateway reads itself, and describes those bodies in OpenAPI."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic.json_schema import models_json_schema

from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.http.bodies import B
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.schema import Body

Handler = Callable[[Gateway, B], Awaitable[Response]]

_REFERENCE = "#/components/schemas/{model}"


class Routes(APIRouter):
    """FastAPI would parse a body of any size on the event loop, and refuse half an emoji in it."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[type[Body]] = []

    def takes(self, path: str, shape: type[B]) -> Callable[[Handler[B]], Handler[B]]:
        def register(handler: Handler[B]) -> Handler[B]:
            async def endpoint(request: Request) -> Response:
                gateway = Gateway.of(request)
                return await handler(gateway, await gateway.read(request, shape))

            content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=shape.__name__)}}}
            self.add_api_route(
                path,
                endpoint,
                methods=["POST"],
                name=handler.__name__,
                description=handler.__doc__,
                responses={"4XX": {"description": "The request is refused."}},
                openapi_extra={"requestBody": {"required": True, "content": content}},
            )
            self.shapes.append(shape)
            return handler

        return register


def describe_bodies(shapes: list[type[Body]]) -> Json:
    _, described = models_json_schema([(shape, "validation") for shape in shapes], ref_template=_REFERENCE)
    schemas: dict[str, Any] = described["$defs"]
    return schemas
