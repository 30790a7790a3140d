"""POST /v1/chat/completions, and its replay."""

from fastapi import Response

from fourstroke.gateway.formats.chat.body import ChatBody, ReplayBody
from fourstroke.gateway.formats.chat.writer import ChatWriter
from fourstroke.gateway.gateway import Gateway
from fourstroke.gateway.reply import new_id
from fourstroke.gateway.routing import Routes

routes = Routes()


@routes.takes("/v1/chat/completions", ChatBody)
async def chat(gateway: Gateway, body: ChatBody) -> Response:
    """Write the next assistant message."""
    reply = await gateway.admit(body.inference, new_id("chatcmpl-"))
    return gateway.answer(ChatWriter(reply, body, gateway.model), body.stream)


@routes.takes("/v1/chat/completions/replay", ReplayBody)
async def replay(gateway: Gateway, body: ReplayBody) -> Response:
    """Answer as chat completions would, had the model written `output`."""
    return await chat(gateway, body)
