"""An output ends at one of its end tokens, in a loop, or at the length that these functions choose."""

from collections.abc import Sequence

from fourstroke.gateway.inputs.limits import check_token_ids
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.inputs.tokenizing import prompt_field
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest
from fourstroke.gateway.protocol.schema import SamplingFields
from fourstroke.v1.detok_pb2 import RepetitionDetection


def end_tokens(model: ServedModel, fields: SamplingFields) -> set[int]:
    check_token_ids(fields.stop_token_ids, model.vocabulary.size, "stop_token_ids")
    return {*fields.stop_token_ids, *(() if fields.ignore_eos else model.end_tokens)}


def repetition_detection(fields: SamplingFields) -> RepetitionDetection | None:
    if not ((limits := fields.repetition_detection) and limits.max_pattern_size):
        return None
    return RepetitionDetection(
        min_pattern_size=limits.min_pattern_size or 1,
        max_pattern_size=limits.max_pattern_size,
        min_count=limits.min_count,
    )


def turn_markers(model: ServedModel, fields: SamplingFields, constrained: bool) -> frozenset[int]:
    """To a grammar, a marker that is not special is text, which must not cut a value short."""
    markers = frozenset() if fields.ignore_eos else model.turns.tokens
    return frozenset(filter(model.vocabulary.is_special, markers)) if constrained else markers


def is_answer(model: ServedModel, request: GenerationRequest, prompt: Sequence[int]) -> bool:
    """Otherwise the model may have to open a turn itself."""
    if isinstance(source := request.source, Conversation):
        return source.add_generation_prompt or source.continue_final_message
    return model.turns.is_answering(prompt)


def output_bounds(
    model: ServedModel, request: GenerationRequest, prompt_tokens: int
) -> tuple[int, int | None]:
    """The fewest tokens and the most. The request outranks the checkpoint, but not the operator."""
    fields, defaults, most = request.sampling, model.defaults, request.max_tokens
    if most is None:
        known = filter(None, (defaults.most_tokens(prompt_tokens), request.default_max_tokens))
        most = min((max(limit, fields.min_tokens) for limit in known), default=None)
    if most and defaults.ceiling:
        most = min(most, defaults.ceiling)
    stated = "min_tokens" in fields.model_fields_set
    return fields.min_tokens if stated else defaults.least_tokens(prompt_tokens), most


def room_for_output(request: GenerationRequest, most: int | None, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    if not prompt_tokens:
        raise ApiError("The prompt is empty; it needs at least one token.", prompt_field(request))
    if room < (0 if most == 0 else 1):
        raise ContextOverflow(prompt_tokens, context, prompt_field(request))
    return room if most is None else min(room, most)
