"""A request's conversation or prompts become token ids that fit the context."""

from collections.abc import Sequence
from dataclasses import dataclass

from fourstroke.gateway.inputs.limits import check_token_ids, too_many_tokens
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.prompts.vocabulary import Segment, TooManyTokens
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow, quote
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest, Prompt
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import (
    THINKING_UNSPECIFIED,
    Thinking,
)


@dataclass(frozen=True)
class TokenizedPrompts:
    ids: list[Sequence[int]]
    thinking: Thinking.ValueType = THINKING_UNSPECIFIED


def tokenize_prompts(
    model: ServedModel, settings: GatewaySettings, request: GenerationRequest, context: int | None = None
) -> TokenizedPrompts:
    """Without a context to fit, only the limit on tokenizing applies."""
    source, salt = request.source, request.sampling.cache_salt
    limit = context or settings.max_tokenize_tokens

    def encode(segments: Sequence[Segment]) -> Sequence[int]:
        ids = vocabulary.encode(segments, limit, framed=request.add_special_tokens, salt=salt)
        if context and vocabulary.outgrows_model and (last := max(ids, default=0)) >= vocabulary.size:
            problem = "is in the model's tokenizer, but past the vocab_size of its config.json."
            raise ApiError(f"The token {quote(vocabulary.name(last))} {problem}", prompt_field(request))
        return ids

    def read(prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, str):
            return encode(vocabulary.find_specials(prompt))
        check_token_ids(prompt, vocabulary.size, "prompt")
        return prompt

    vocabulary = model.vocabulary
    try:
        if isinstance(source, Conversation):
            rendering = model.require_template(bool(source.tools)).render(source)
            return TokenizedPrompts([encode(rendering.segments)], rendering.thinking)
        return TokenizedPrompts([read(prompt) for prompt in source])
    except TooManyTokens as excess:
        if context:
            raise ContextOverflow(excess.count, context, prompt_field(request)) from None
        raise too_many_tokens(prompt_field(request), settings) from None


def prompt_field(request: GenerationRequest) -> str:
    return "messages" if isinstance(request.source, Conversation) else "prompt"
