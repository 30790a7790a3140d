"""What only an admin's key may do."""

from fastapi import Request, Response

from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.engine.jobs import Unavailable
from fourstroke.gateway.http.streaming import json_response
from fourstroke.gateway.owners import current_tenant
from fourstroke.gateway.protocol.errors import ApiError

routes = Routes()


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Forget every tenant's cached prompts, in host memory too. Running requests go on."""
    if not current_tenant.get().admin:
        raise ApiError("This needs a key that has admin = true in --api-keys-file.", status=403)
    try:
        await Gateway.of(request).engine.reset_prefix_cache()
    except Unavailable as error:
        raise ApiError(str(error), status=503) from None
    return json_response({"success": True})
