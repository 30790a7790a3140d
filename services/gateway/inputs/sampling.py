"""A request's sampling fields become the rules that the worker applies."""

from fourstroke.common.tokens import pack_ids
from fourstroke.gateway.inputs.limits import check_token_ids
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.prompts.vocabulary import TooManyTokens, Untokenizable
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.request import GenerationRequest
from fourstroke.gateway.protocol.schema import SamplingFields
from fourstroke.v1.request_pb2 import Sampling

_TINY = 1e-5  # a temperature or top_p below this is greedy, and could vanish in float32
_MOST_BAD_WORD_TOKENS = 16_384
_MOST_NAMED_SCORES = 1 << 25  # of one choice, whose record must fit one Redis string


def sampling_params(model: ServedModel, fields: SamplingFields) -> Sampling:
    """The proto's zero switches a rule off, where the API's neutral value is often 1."""
    rules = dict(fields)
    return Sampling(
        temperature=0 if min(rules["temperature"], rules["top_p"]) < _TINY else rules["temperature"],
        top_p=rules["top_p"] if rules["top_p"] < 1 else 0,
        top_k=int(rules["top_k"]) if 0 < rules["top_k"] < model.vocabulary.size else 0,
        min_p=rules["min_p"],
        repetition_penalty=0 if rules["repetition_penalty"] == 1 else rules["repetition_penalty"],
        presence_penalty=fields.presence_penalty,
        frequency_penalty=fields.frequency_penalty,
        logit_bias=_logit_bias(model, fields.logit_bias),
        allowed_token_ids=_allowed_tokens(model, fields.allowed_token_ids or []),
        bad_words=_bad_words(model, fields),
    )


def scored_tokens(model: ServedModel, request: GenerationRequest, max_tokens: int) -> list[int]:
    name, tokens = "logprob_token_ids", list(dict.fromkeys(request.sampling.logprob_token_ids))
    if tokens and request.logprobs is None:
        raise ApiError(f"{name} needs a request that asks for logprobs.", name)
    if tokens and request.max_tokens == 0:
        raise ApiError(f"{name} scores only output, and max_tokens is 0.", name)
    check_token_ids(tokens, model.vocabulary.size, name)
    if len(tokens) * max_tokens > _MOST_NAMED_SCORES:
        most = _MOST_NAMED_SCORES // len(tokens)
        raise ApiError(f"With {len(tokens)} {name}, max_tokens can be at most {most}.", name)
    return tokens


def _allowed_tokens(model: ServedModel, tokens: list[int]) -> bytes:
    check_token_ids(tokens, model.vocabulary.size, "allowed_token_ids")
    return pack_ids(set(tokens))


def _bad_words(model: ServedModel, fields: SamplingFields) -> list[bytes]:
    """Each word as it is spelt at the start of a text, and after a space."""
    vocabulary, words, left = model.vocabulary, [], _MOST_BAD_WORD_TOKENS
    for word in dict.fromkeys(word.lstrip() or word for word in fields.bad_words):
        for text in (word, f" {word}"):
            try:
                ids = vocabulary.encode(vocabulary.find_specials(text), left, salt=fields.cache_salt)
            except TooManyTokens:
                problem = (
                    f"with and without a space before each, have more than {_MOST_BAD_WORD_TOKENS} tokens"
                )
                raise ApiError(f"bad_words, {problem}.", "bad_words") from None
            except Untokenizable as cause:
                raise ApiError(f"A word in bad_words {cause}.", "bad_words") from None
            if not ids:
                raise ApiError(f"The model has no tokens for {quote(word)} in bad_words.", "bad_words")
            words.append(pack_ids(ids))
            left -= len(ids)
    return words


def _logit_bias(model: ServedModel, biases: dict[str, float]) -> dict[int, float]:
    for key in biases:
        if not (key.isascii() and key.isdecimal() and len(key) < 20):
            raise ApiError(f"The keys of logit_bias are token ids; {quote(key)} is none.", "logit_bias")
    clamped = {int(key): max(-100.0, min(100.0, bias)) for key, bias in biases.items()}
    check_token_ids(clamped, model.vocabulary.size, "logit_bias")
    return clamped
