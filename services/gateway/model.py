"""What the gateway knows of the model being served: its names, tokens, template and defaults."""

from dataclasses import dataclass

from pydantic import ValidationError

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.identity import identify
from fourstroke.gateway.errors import ApiError, quote
from fourstroke.gateway.prompts.template import ChatTemplate, named_tokens
from fourstroke.gateway.prompts.vocabulary import Vocabulary
from fourstroke.gateway.schema import SamplingFields
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.identity_pb2 import Identity

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    vocabulary: Vocabulary
    template: ChatTemplate | None
    end_tokens: tuple[int, ...]
    sampling_defaults: dict[str, float]
    identity: Identity

    @classmethod
    def load(cls, settings: GatewaySettings) -> "ServedModel":
        checkpoint = Checkpoint.open(settings)
        vocabulary = Vocabulary(checkpoint)
        return cls(
            names=settings.served_model_name or (checkpoint.name,),
            vocabulary=vocabulary,
            template=ChatTemplate.load(checkpoint, vocabulary, settings),
            end_tokens=_end_tokens(checkpoint, vocabulary),
            sampling_defaults=_sampling_defaults(checkpoint),
            identity=identify(checkpoint),
        )

    def resolve(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"The model {quote(name)} does not exist; this server has {', '.join(self.names)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name or self.names[0]

    def require_template(self) -> ChatTemplate:
        if self.template is None:
            raise ApiError("This model has no chat template; the server needs --chat-template.", "messages")
        return self.template


def _end_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Each file may name only some: GLM-5.2's tokenizer config has one of three."""
    found: list[int | None] = []
    for config in (checkpoint.generation_config, checkpoint.config):
        named = config.get("eos_token_id")
        found += named if isinstance(named, list) else [named]
    found.append(vocabulary.find(named_tokens(checkpoint).get("eos_token", "")))
    return tuple(dict.fromkeys(t for t in found if isinstance(t, int) and 0 <= t < vocabulary.size))


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, float]:
    config = checkpoint.generation_config
    defaults = _NEUTRAL | {name: config[name] for name in _NEUTRAL if config.get(name) is not None}
    try:
        SamplingFields.model_validate(defaults)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise StartupError(f"{mistake['loc'][0]} in generation_config.json: {mistake['msg']}.") from None
    return defaults
