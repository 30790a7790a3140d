"""A replay decodes output that the client supplies, and runs no model."""

from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.inputs.limits import check_token_ids, too_many_tokens
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.prompts.vocabulary import TooManyTokens, Untokenizable
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import Script
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_LENGTH, Progress


def scripted_log(model: ServedModel, settings: GatewaySettings, script: Script, ends: set[int]) -> Progress:
    """The token log that the scheduler would have written."""
    vocabulary, limit = model.vocabulary, settings.max_tokenize_tokens
    try:
        output = script.output
        ids = vocabulary.encode([output], limit) if isinstance(output, str) else output
    except TooManyTokens:
        raise too_many_tokens("output", settings) from None
    except Untokenizable as problem:
        raise ApiError(f"output {problem}.", "output") from None
    if len(ids) * script.choices > limit:
        raise too_many_tokens("output", settings)
    check_token_ids(ids, vocabulary.size, "output")
    if vocabulary.count_bytes(ids) * script.choices > MOST_CHARACTERS:
        raise ApiError(f"output, once for each choice, spells over {MOST_CHARACTERS} bytes.", "output")
    if (end := next((place for place, token in enumerate(ids) if token in ends), None)) is not None:
        return Progress(tokens=ids[: end + 1], finish=FINISH_END_TOKEN)
    if script.ended_by == "length":
        return Progress(tokens=ids, finish=FINISH_LENGTH)
    if not model.end_tokens:
        raise ApiError("This model has no end token, so its output can only end by length.", "ended_by")
    return Progress(tokens=[*ids, model.end_tokens[0]], finish=FINISH_END_TOKEN)
