"""What a generation config, the checkpoint's or the operator's, asks of requests that leave a field out."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.gateway.protocol.schema import Count, Many, Positive, SamplingFields, Shape
from fourstroke.gateway.settings import GatewaySettings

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
_IDLE = ("bos_token_id", "pad_token_id", "use_cache", "transformers_version", "_from_model_config")
_OVERRIDE_FLAG = "--override-generation-config"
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
    end_tokens: Any  # eos_token_id, as the config has it
    ceiling: int | None  # as in vLLM, no request may exceed a max_new_tokens that the operator has chosen

    @classmethod
    def read(cls, checkpoint: Checkpoint, settings: GatewaySettings) -> "GenerationDefaults":
        base, file = _base_config(checkpoint, settings.generation_config)
        overrides = settings.override_generation_config or {}
        _check_overrides(overrides, checkpoint)
        if overrides.get("temperature") is not None:
            base = base | {"do_sample": True}
        config = {name: value for name, value in {**base, **overrides}.items() if value is not None}

        def source(name: object) -> str:
            return _OVERRIDE_FLAG if name in overrides else file

        for name, neutral in _UNSUPPORTED.items():
            if config.get(name) not in (None, [], {}, neutral):
                problem = f"has {name} {config[name]!r}, which is not supported; remove it"
                raise StartupError(f"{source(name)} {problem}.")
        given = _NEUTRAL | {name: config[name] for name in _NEUTRAL if name in config}
        try:
            fields, stated = SamplingFields.model_validate(given), _Stated.model_validate(config)
        except ValidationError as error:
            mistake = error.errors()[0]
            field = mistake["loc"][0]
            raise StartupError(f"{field} in {source(field)}: {mistake['msg']}.") from None
        sampling = {name: getattr(fields, name) for name in _NEUTRAL} | {"stop": stated.stop_strings}
        is_chosen = "max_new_tokens" in overrides or settings.generation_config != "auto"
        return cls(
            sampling if stated.do_sample else sampling | {"temperature": 0},
            stated,
            config.get("eos_token_id"),
            stated.max_new_tokens if is_chosen else None,
        )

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


def _base_config(checkpoint: Checkpoint, choice: str) -> tuple[dict[str, Any], str]:
    """The config that --generation-config chooses, and its file. Turns still end at the model's tokens."""
    if choice == "auto":
        return checkpoint.generation_config, checkpoint.generation_file
    ends = {"eos_token_id": checkpoint.generation_config.get("eos_token_id")}
    if choice == "vllm":
        return ends, checkpoint.generation_file
    path = Path(choice).expanduser() / "generation_config.json"
    if not path.is_file():
        raise StartupError(
            f"--generation-config cannot be {choice!r}: expected auto, vllm, or a folder with {path.name}."
        )
    return ends | Checkpoint(choice, path.parent).read_json(path.name), str(path)


def _check_overrides(overrides: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """A file may hold anything, but what an operator types is meant to count."""
    honoured = [*_NEUTRAL, *_Stated.model_fields, "eos_token_id"]
    for name in overrides:
        if name not in (*honoured, *_UNSUPPORTED, *_IDLE):
            near = get_close_matches(name, honoured, 1)
            advice = f"did you mean {near[0]}?" if near else f"it takes {', '.join(honoured)}."
            raise StartupError(f"{_OVERRIDE_FLAG} has no field {name!r}; {advice}")
    if (ends := overrides.get("eos_token_id")) is not None:
        ids = range(checkpoint.count_text_tokens())
        if not all(type(end) is int and end in ids for end in (ends if isinstance(ends, list) else [ends])):
            raise StartupError(f"eos_token_id in {_OVERRIDE_FLAG}: expected token ids below {len(ids)}.")
