"""OpenAI's /v1/responses."""

import asyncio
import contextlib
from collections.abc import Iterator

from fastapi import Request, Response

from fourstroke.gateway.api.responses.body import InputTokensBody, ResponsesBody
from fourstroke.gateway.api.responses.fetching import fetch_input
from fourstroke.gateway.api.responses.listing import PageQuery, list_input
from fourstroke.gateway.api.responses.writer import ResponsesWriter
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.engine.reply import Reply, new_id
from fourstroke.gateway.http.bodies import validate_fields
from fourstroke.gateway.http.streaming import EVENT_STREAM, json_response
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow
from fourstroke.gateway.protocol.request import GenerationRequest
from fourstroke.gateway.protocol.schema import SamplingFields
from fourstroke.gateway.tracing import current_trace

routes = Routes()

_OWN_NAMES = {"messages": "input", "response_format": "text.format"}  # of fields that errors point at


@routes.takes("/v1/responses", ResponsesBody)
async def create_response(gateway: Gateway, body: ResponsesBody) -> Response:
    """Write the next assistant turn as a list of items."""
    current_trace().adopt(body.request_id)
    reply_id = new_id("resp_")  # it is the key of a record, so no client may choose it
    source = await fetch_input(gateway.responses, body, gateway.settings)
    try:
        with _own_names():
            reply = await gateway.admit(
                lambda: body.to_request(source.conversation(), source.text_options.format), reply_id
            )
    except ContextOverflow as error:
        if not body.stream:
            raise
        # Codex compacts only when the stream itself reports the overflow.
        writer = ResponsesWriter(Reply(reply_id, gateway.model.resolve(body.model)), body, source, gateway)
        return Response(writer.opening() + writer.failure(error), media_type=EVENT_STREAM)
    return gateway.answer(ResponsesWriter(reply, body, source, gateway), body.stream)


@routes.takes("/v1/responses/input_tokens", InputTokensBody)
async def count_input_tokens(gateway: Gateway, body: InputTokensBody) -> Response:
    """How many tokens the model would read for this input."""
    source = await fetch_input(gateway.responses, body, gateway.settings)
    with _own_names():
        ids = await gateway.tokenize(
            lambda: GenerationRequest(source.conversation(), SamplingFields(), body.max_output_tokens)
        )
    return json_response({"object": "response.input_tokens", "input_tokens": len(ids)})


@routes.get("/v1/responses/{response_id}")
async def show_response(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise ApiError("This server cannot stream a stored response again; leave out stream.", "stream")
    store = Gateway.of(request).responses
    if (response := await store.response(response_id)) is None:
        raise ApiError(store.not_found(response_id), status=404)
    return Response(response, media_type="application/json")


@routes.get("/v1/responses/{response_id}/input_items")
async def list_input_items(request: Request, response_id: str) -> Response:
    """What a stored response was written from, in pages: by `order`, up to `limit`, from `after`."""
    query = validate_fields(dict(request.query_params), PageQuery)
    try:
        history = await Gateway.of(request).responses.history(response_id, renew=False)
    except ApiError as error:
        raise error if error.status != 400 else ApiError(error.message, status=404) from None
    return json_response(await asyncio.to_thread(list_input, history, query))


@routes.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    store = Gateway.of(request).responses
    if not await store.delete(response_id):
        raise ApiError(store.not_found(response_id), status=404)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@contextlib.contextmanager
def _own_names() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        error.param = _OWN_NAMES.get(error.param or "", error.param)
        raise
