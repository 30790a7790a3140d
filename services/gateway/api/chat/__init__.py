"""POST /v1/chat/completions, and its replay."""

from fastapi import Response

from fourstroke.gateway.api.chat.body import ChatBody, ReplayBody
from fourstroke.gateway.api.chat.writer import ChatWriter
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway

routes = Routes()


@routes.takes("/v1/chat/completions", ChatBody)
async def chat(gateway: Gateway, body: ChatBody) -> Response:
    """Write the next assistant message."""
    reply = await gateway.admit(body.to_request, gateway.reply_id("chatcmpl-", body))
    writer = ChatWriter(reply, body, gateway.model, gateway.settings.enable_force_include_usage)
    return gateway.answer(writer, body.stream)


@routes.takes("/v1/chat/completions/replay", ReplayBody)
async def replay(gateway: Gateway, body: ReplayBody) -> Response:
    """Answer as chat completions would, had the model written `output`."""
    return await chat(gateway, body)
