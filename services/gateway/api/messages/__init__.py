"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from fastapi import Response

from fourstroke.gateway.api.messages.body import CountTokensBody, MessagesBody
from fourstroke.gateway.api.messages.writer import MessagesWriter
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.http.streaming import json_response
from fourstroke.gateway.protocol.request import GenerationRequest
from fourstroke.gateway.protocol.schema import SamplingFields

routes = Routes()


@routes.takes("/v1/messages", MessagesBody)
async def create_message(gateway: Gateway, body: MessagesBody) -> Response:
    """Write the next assistant message, or continue the last one."""
    reply = await gateway.admit(body.to_request, gateway.reply_id("msg_", body))
    return gateway.answer(MessagesWriter(reply, body), body.stream)


@routes.takes("/v1/messages/count_tokens", CountTokensBody)
async def count_tokens(gateway: Gateway, body: CountTokensBody) -> Response:
    """How many tokens the model would read for these messages."""
    ids = await gateway.tokenize(
        lambda: GenerationRequest(body.conversation(), SamplingFields(), max_tokens=0)
    )
    return json_response({"input_tokens": len(ids)})
