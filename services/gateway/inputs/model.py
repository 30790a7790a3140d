"""What the gateway knows of the model being served: its names, tokens, template and defaults."""

from dataclasses import dataclass

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.rpc.identity import identify
from fourstroke.gateway.inputs.defaults import GenerationDefaults
from fourstroke.gateway.inputs.prompts.template import ChatTemplate
from fourstroke.gateway.inputs.prompts.turns import TurnMarkers, find_role_markers
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.identity_pb2 import Identity


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    vocabulary: PromptVocabulary
    template: ChatTemplate | None
    tool_template: ChatTemplate | None  # for conversations with tools, if the checkpoint has a second one
    end_tokens: tuple[int, ...]
    turns: TurnMarkers
    defaults: GenerationDefaults
    identity: Identity

    @classmethod
    def load(cls, settings: GatewaySettings) -> "ServedModel":
        checkpoint = Checkpoint.open(settings)
        defaults = GenerationDefaults.read(checkpoint, settings)
        vocabulary = PromptVocabulary(checkpoint)
        template, for_tools = _load_templates(checkpoint, vocabulary, settings)
        return cls(
            names=settings.served_model_name or (checkpoint.name,),
            vocabulary=vocabulary,
            template=template,
            tool_template=for_tools if for_tools and for_tools.knows_tools else None,
            end_tokens=_end_tokens(checkpoint, defaults, vocabulary),
            turns=TurnMarkers.find(template, vocabulary) if template else TurnMarkers(),
            defaults=defaults,
            identity=identify(checkpoint),
        )

    def resolve(self, name: str | None) -> str:
        if name and name not in self.names:
            message = f"The model {quote(name)} does not exist; this server has {', '.join(self.names)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name or self.names[0]

    def require_template(self, with_tools: bool = False) -> ChatTemplate:
        if with_tools and self.tool_template:
            return self.tool_template
        if self.template is None:
            raise ApiError("This model has no chat template; the server needs --chat-template.", "messages")
        return self.template


def _load_templates(
    checkpoint: Checkpoint, vocabulary: PromptVocabulary, settings: GatewaySettings
) -> list[ChatTemplate | None]:
    """No message may spell a role's marker. Only the templates show which tokens those are."""

    def load() -> list[ChatTemplate | None]:
        return [ChatTemplate.load(checkpoint, vocabulary, settings, name) for name in ("default", "tool_use")]

    templates = load()
    markers = {token for each in templates if each for token in find_role_markers(each, vocabulary)}
    if all(map(vocabulary.is_special, markers)):
        return templates
    vocabulary.reserve(markers)
    return load()


def _end_tokens(
    checkpoint: Checkpoint, defaults: GenerationDefaults, vocabulary: PromptVocabulary
) -> tuple[int, ...]:
    """Each file may name only some: GLM-5.2's tokenizer config has one of three."""
    found: list[int | None] = []
    for named in (defaults.end_tokens, checkpoint.config.get("eos_token_id")):
        found += named if isinstance(named, list) else [named]
    found.append(vocabulary.find(checkpoint.tokenizer_files.named_tokens.get("eos_token", "")))
    return tuple(dict.fromkeys(t for t in found if isinstance(t, int) and 0 <= t < vocabulary.size))
