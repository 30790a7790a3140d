"""OpenAI's /v1/responses."""

from fastapi import Request, Response

from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.api.responses.writer import ResponsesWriter
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.engine.reply import Reply, new_id
from fourstroke.gateway.http.streaming import EVENT_STREAM, json_response
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow

routes = Routes()

_OWN_NAMES = {"messages": "input", "response_format": "text.format"}  # of fields that errors point at


@routes.takes("/v1/responses", ResponsesBody)
async def create_response(gateway: Gateway, body: ResponsesBody) -> Response:
    """Write the next assistant turn as a list of items."""
    previous, reply_id = body.previous_response_id, new_id("resp_")
    history = await gateway.responses.history(previous) if previous else None
    try:
        reply = await gateway.admit(lambda: body.to_request(history.messages if history else ()), reply_id)
    except ApiError as error:
        error.param = _OWN_NAMES.get(error.param or "", error.param)
        if not (body.stream and isinstance(error, ContextOverflow)):
            raise
        # Codex compacts only when the stream itself reports the overflow.
        writer = ResponsesWriter(Reply(reply_id, gateway.model.resolve(body.model)), body, gateway.responses)
        return Response(writer.opening() + writer.failure(error), media_type=EVENT_STREAM)
    return gateway.answer(ResponsesWriter(reply, body, gateway.responses, history), body.stream)


@routes.get("/v1/responses/{response_id}")
async def show_response(request: Request, response_id: str) -> Response:
    store = Gateway.of(request).responses
    if (response := await store.response(response_id)) is None:
        raise ApiError(store.not_found(response_id), status=404)
    return json_response(response)


@routes.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    store = Gateway.of(request).responses
    if not await store.delete(response_id):
        raise ApiError(store.not_found(response_id), status=404)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})
