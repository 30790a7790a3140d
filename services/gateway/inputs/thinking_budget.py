"""A request's thinking budget becomes what the worker needs to close the reasoning in time."""

from collections.abc import Sequence

from fourstroke.common.markup import THINK_CLOSE, THINK_OPEN
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest
from fourstroke.v1.detok_pb2 import THINKING_OPEN, Decoding
from fourstroke.v1.request_pb2 import Request, ThinkingBudget

_MOST_CLOSING_TOKENS = 64


def thinking_budget(
    vocabulary: PromptVocabulary,
    request: GenerationRequest,
    prompt: Sequence[int],
    job: Request,
    decoding: Decoding,
) -> ThinkingBudget | None:
    """None if it cannot bind. As in vLLM, reasoning that the prompt has begun counts against it."""
    source, tokens = request.source, request.sampling.thinking_token_budget
    if tokens is None and isinstance(source, Conversation):
        tokens = source.thinking_budget
    if tokens is None or tokens < 0:
        return None
    if isinstance(source, Conversation):
        if not decoding.thinking:
            return None
        is_open = decoding.thinking == THINKING_OPEN
        spent = _reasoning_in(vocabulary, prompt) if is_open else None
    else:
        is_open = (spent := _reasoning_in(vocabulary, prompt)) is not None
        if is_open and job.sampling.grammar:
            problem = f"The format binds all of a raw prompt's output, so no {THINK_CLOSE} can be forced"
            raise ApiError(f"{problem}; leave out thinking_token_budget.", "thinking_token_budget")
    if (left := max(tokens - (spent or 0), 0)) >= job.max_tokens:
        return None
    whole = vocabulary.find(THINK_CLOSE)
    closing = vocabulary.encode([THINK_CLOSE], _MOST_CLOSING_TOKENS) if whole is None else [whole]
    return ThinkingBudget(tokens=left, open=is_open, closing=closing, tool_format=decoding.tool_format)


def _reasoning_in(vocabulary: PromptVocabulary, prompt: Sequence[int]) -> int | None:
    """The tokens after a <think> that the last turn leaves open, if there is one."""
    opening, closing = THINK_OPEN.encode(), THINK_CLOSE.encode()
    later: list[bytes] = []  # the spellings, from the last token back
    for token in reversed(prompt):
        later.append(own := vocabulary.token_bytes(token))
        text = own + b"".join(later[-2 : -1 - len(closing) : -1])[: len(closing) - 1]
        if (start := text.rfind(opening)) > text.rfind(closing):
            tag_bytes = start + len(opening)
            while tag_bytes > 0:
                tag_bytes -= len(later.pop())
            return len(later)
        if closing in text or vocabulary.is_special(token):
            break
    return None
