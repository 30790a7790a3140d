"""What a checkpoint's generation config asks of requests that leave a field out."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field, ValidationError

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.gateway.protocol.schema import Count, Many, Positive, SamplingFields, Shape

_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# Each would change what transformers writes, unless it is empty or has the value given here.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "exponential_decay_length_penalty")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("top_h", "dola_layers", "watermarking_config", "max_time")),
}
_PLACEHOLDER_LENGTH = 20  # the max_length that older transformers wrote when nobody had set one


class _Stated(Shape):
    do_sample: bool = True
    max_new_tokens: Positive | None = None
    max_length: Count = _PLACEHOLDER_LENGTH
    min_new_tokens: Count | None = None
    min_length: Count = 0
    stop_strings: str | Many[str] = Field(default_factory=list)


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # by the names of SamplingFields
    stated: _Stated

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "GenerationDefaults":
        config, file = checkpoint.generation_config, checkpoint.generation_file
        for name, neutral in _UNSUPPORTED.items():
            if config.get(name) not in (None, [], {}, neutral):
                raise StartupError(f"{file} has {name} {config[name]!r}, which is not supported; remove it.")
        given = _NEUTRAL | {name: config[name] for name in _NEUTRAL if config.get(name) is not None}
        try:
            fields, stated = SamplingFields.model_validate(given), _Stated.model_validate(config)
        except ValidationError as error:
            mistake = error.errors()[0]
            raise StartupError(f"{mistake['loc'][0]} in {file}: {mistake['msg']}.") from None
        sampling = {name: getattr(fields, name) for name in _NEUTRAL} | {"stop": stated.stop_strings}
        return cls(sampling if stated.do_sample else sampling | {"temperature": 0}, stated)

    def complete(self, fields: SamplingFields) -> SamplingFields:
        absent = {name: value for name, value in self.sampling.items() if name not in fields.model_fields_set}
        return fields.model_copy(update=absent)

    def most_tokens(self, prompt_tokens: int) -> int | None:
        """max_length counts the prompt, and says nothing of prompts that already reach it."""
        stated = self.stated
        if stated.max_new_tokens or stated.max_length == _PLACEHOLDER_LENGTH:
            return stated.max_new_tokens
        return stated.max_length - prompt_tokens if stated.max_length > prompt_tokens else None

    def least_tokens(self, prompt_tokens: int) -> int:
        stated = self.stated
        return (
            max(stated.min_length - prompt_tokens, 0)
            if stated.min_new_tokens is None
            else stated.min_new_tokens
        )
