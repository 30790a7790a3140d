"""POST /tokenize and /detokenize."""

import asyncio

from fastapi import Response
from pydantic import Field

from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.api.chat.body import ChatMessage, ConversationFields
from fourstroke.gateway.api.routing import Routes
from fourstroke.gateway.api.state import Gateway
from fourstroke.gateway.http.streaming import json_response
from fourstroke.gateway.inputs.limits import check_token_ids, too_many_tokens
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import GenerationRequest
from fourstroke.gateway.protocol.schema import Body, Count, Many, SamplingFields

routes = Routes()


class TokenizeBody(ConversationFields):
    unsupported = ("chat_template",)

    prompt: str | None = None
    messages: Many[ChatMessage] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_request(self) -> GenerationRequest:
        if (self.prompt is None) == (not self.messages):
            raise ApiError("Give either prompt or messages.", "prompt")
        raw = self.prompt is not None
        framed = raw if self.add_special_tokens is None else self.add_special_tokens
        source = self.conversation() if self.prompt is None else [self.prompt]
        return GenerationRequest(source, SamplingFields(), max_tokens=0, add_special_tokens=framed)


class DetokenizeBody(Body):
    tokens: Many[Count]


@routes.takes("/tokenize", TokenizeBody)
async def tokenize(gateway: Gateway, body: TokenizeBody) -> Response:
    """The token ids that the model would read for a prompt or for messages."""
    ids = await gateway.tokenize(body.to_request)
    name = gateway.model.vocabulary.name
    names = (
        await asyncio.to_thread(lambda: [name(token) for token in ids]) if body.return_token_strs else None
    )
    context = gateway.engine.max_model_len
    return json_response(
        {"count": len(ids), "max_model_len": context, "tokens": list(ids), "token_strs": names}
    )


@routes.takes("/detokenize", DetokenizeBody)
async def detokenize(gateway: Gateway, body: DetokenizeBody) -> Response:
    """The text of token ids, special tokens included."""
    vocabulary = gateway.model.vocabulary
    if len(body.tokens) > gateway.settings.max_tokenize_tokens:
        raise too_many_tokens("tokens", gateway.settings)
    check_token_ids(body.tokens, vocabulary.size, "tokens")
    if await asyncio.to_thread(vocabulary.count_bytes, body.tokens) > MOST_CHARACTERS:
        raise ApiError(f"tokens spell over {MOST_CHARACTERS} bytes; send fewer.", "tokens")
    return json_response({"prompt": await asyncio.to_thread(vocabulary.decode, body.tokens)})
