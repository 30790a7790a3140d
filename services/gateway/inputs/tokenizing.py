"""A request's conversation or prompts become token ids that fit the context."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fourstroke.gateway.inputs.limits import check_token_ids, too_many_tokens
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.prompts.vocabulary import Segment, TooManyTokens, Untokenizable
from fourstroke.gateway.inputs.tidying import tidy
from fourstroke.gateway.inputs.truncating import cut_tokens, drop_oldest
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow, quote
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest, Prompt, TextTooLong
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import (
    THINKING_UNSPECIFIED,
    Thinking,
)

MOST_BATCH_TOKENS = 1 << 24


@dataclass(frozen=True)
class TokenizedPrompts:
    ids: list[Sequence[int]]
    thinking: Thinking.ValueType = THINKING_UNSPECIFIED


def tokenize_prompts(
    model: ServedModel, settings: GatewaySettings, request: GenerationRequest, context: int | None = None
) -> TokenizedPrompts:
    """Without a context to fit, only the limit on tokenizing applies."""
    source, fields, vocabulary = request.source, request.sampling, model.vocabulary
    kept = _most_kept(request, context)
    bound = None if kept else context  # what is to be cut may be longer than the context

    def encode(segments: Sequence[Segment]) -> Sequence[int]:
        limit, framed = bound or settings.max_tokenize_tokens, request.add_special_tokens
        ids = vocabulary.encode(segments, limit, framed=framed, salt=fields.cache_salt)
        if context and vocabulary.outgrows_model and (last := max(ids, default=0)) >= vocabulary.size:
            problem = "is in the model's tokenizer, but past the vocab_size of its config.json."
            raise ApiError(f"The token {quote(vocabulary.name(last))} {problem}", prompt_field(request))
        return ids

    def cut(ids: Sequence[int], framed: bool) -> Sequence[int]:
        frame = (len(vocabulary.opening), len(vocabulary.closing)) if framed else ()
        return cut_tokens(ids, kept, fields.truncation_side, *frame) if kept else ids

    def read(prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt, str):
            return cut(encode(vocabulary.find_specials(prompt)), request.add_special_tokens)
        check_token_ids(prompt, vocabulary.size, "prompt")
        return cut(prompt, framed=False)

    try:
        if not isinstance(source, Conversation):
            return TokenizedPrompts(_gather(map(read, source)))
        template = model.require_template(bool(source.tools))
        rendering = template.render(tidy(source, template.part_separator))
        whole = encode(rendering.segments)
        ids = cut(whole, request.add_special_tokens)
        lost_end = len(ids) < len(whole) and fields.truncation_side == "right"
        return TokenizedPrompts([ids], THINKING_UNSPECIFIED if lost_end else rendering.thinking)
    except Untokenizable as problem:
        raise ApiError(f"{prompt_field(request)} {problem}.", prompt_field(request)) from None
    except TooManyTokens as excess:
        if bound:
            raise ContextOverflow(excess.count, bound, prompt_field(request)) from None
        raise too_many_tokens(prompt_field(request), settings) from None


def fit_conversation(
    model: ServedModel, settings: GatewaySettings, request: GenerationRequest, context: int
) -> GenerationRequest:
    """If it may lose its oldest messages, it leaves up to a quarter of the context to the answer."""
    source = request.source
    if not (isinstance(source, Conversation) and source.drops_oldest):
        return request
    room = context - min(request.max_tokens or context, context // 4)

    def fits(conversation: Conversation) -> bool:
        try:
            tokenize_prompts(model, settings, replace(request, source=conversation), room)
        except (ContextOverflow, TextTooLong):
            return False
        return True

    tidied = tidy(source, model.require_template(bool(source.tools)).part_separator)
    return replace(request, source=drop_oldest(tidied, fits))


def _gather(prompts: Iterable[Sequence[int]]) -> list[Sequence[int]]:
    gathered, tokens = [], 0
    for ids in prompts:
        gathered.append(ids)
        if (tokens := tokens + len(ids)) > MOST_BATCH_TOKENS:
            raise ApiError(f"The prompts have over {MOST_BATCH_TOKENS} tokens in all; send fewer.", "prompt")
    return gathered


def _most_kept(request: GenerationRequest, context: int | None) -> int | None:
    kept = request.sampling.truncate_prompt_tokens
    if kept == 0:
        raise ApiError("truncate_prompt_tokens of 0 would leave no prompt.", "truncate_prompt_tokens")
    if kept == -1:
        return context and context - (request.max_tokens != 0)
    return kept


def prompt_field(request: GenerationRequest) -> str:
    return "messages" if isinstance(request.source, Conversation) else "prompt"
