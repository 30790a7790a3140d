"""A request's sampling fields become the rules that the worker applies."""

from fourstroke.gateway.inputs.limits import check_token_ids
from fourstroke.gateway.inputs.model import ServedModel
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.schema import SamplingFields
from fourstroke.v1.request_pb2 import Sampling

_TINY = 1e-5  # a temperature or top_p below this is greedy, and could vanish in float32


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
    )


def _logit_bias(model: ServedModel, biases: dict[str, float]) -> dict[int, float]:
    for key in biases:
        if not (key.isascii() and key.isdecimal() and len(key) < 20):
            raise ApiError(f"The keys of logit_bias are token ids; {quote(key)} is none.", "logit_bias")
    clamped = {int(key): max(-100.0, min(100.0, bias)) for key, bias in biases.items()}
    check_token_ids(clamped, model.vocabulary.size, "logit_bias")
    return clamped
