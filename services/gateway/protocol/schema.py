"""The rules that every request body shares, and the sampling fields that every generating route takes."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from fourstroke.gateway.protocol.jsontext import Json

T = TypeVar("T")

_MOST_ENTRIES = 1 << 18  # more than a vocabulary has tokens
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})(e[+-]?\d{1,3})?", re.ASCII | re.I)


def _as_number(value: Any) -> Any:
    """Settings that came from a form or a variable arrive as "0.7", which vLLM takes too."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return value


def _as_integer(value: Any) -> Any:
    """Clients that hold every number as a double send 3.0, which JSON Schema counts as an integer."""
    return int(value) if type(value) is float and value.is_integer() else value


def _check_entries(table: Any) -> Any:
    """Each entry of a wrong type makes an error of its own."""
    if isinstance(table, dict) and len(table) > _MOST_ENTRIES:
        raise ValueError(f"It may have at most {_MOST_ENTRIES} entries")
    return table


# These go after a number's bounds, so that the schema shows them.
NUMERIC = BeforeValidator(_as_number)
WHOLE = BeforeValidator(lambda value: _as_integer(_as_number(value)))
Many = Annotated[list[T], Field(fail_fast=True)]  # a million bad items must not make a million errors
Count = Annotated[int, Field(ge=0), WHOLE]
Positive = Annotated[int, Field(ge=1), WHOLE]
TokenId = Annotated[int, Field(ge=0), BeforeValidator(_as_integer)]  # in a prompt, where "12" is text
Table = Annotated[dict[str, T], BeforeValidator(_check_entries)]  # of a simple type
Label = Annotated[str, Field(max_length=256)]  # that is repeated, or searched
Name = Annotated[str, Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2), NUMERIC]
Share = Annotated[float, Field(ge=0, le=1), NUMERIC]


class Shape(BaseModel):
    """Types are strict but for numbers, unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {name: value for name, value in data.items() if value is not None}
        return data


class Body(Shape):
    # Fields of other servers that would change the answer. Ignoring them would mislead, so they are refused.
    # A dot leads into an object.
    unsupported: ClassVar[tuple[str, ...]] = ()

    model: str | None = None


class ByType:
    """Marks a union of shapes that their `type` tells apart.

    A member whose `type` has a default takes objects without one; a member whose `type` is `str` takes
    the types that no other member names.
    """

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members: dict[str | None, CoreSchema] = {}
        implied = None
        for member in get_args(union):
            field = member.model_fields["type"]
            names = get_args(field.annotation) if get_origin(field.annotation) is Literal else (None,)
            members |= dict.fromkeys(names, handler.generate_schema(member))
            implied = implied if field.is_required() else field.default

        # Tags appear in the location of a mistake, where they must not pass for keys.
        def choose(data: Any) -> str:
            data = vars(data) if isinstance(data, Shape) else data  # when it is written out again
            name = (data.get("type") or implied) if isinstance(data, dict) else None
            return f"<{name if isinstance(name, str) and name in members else None}>"

        known = ", ".join(filter(None, members))
        return core_schema.tagged_union_schema(
            {f"<{name}>": schema for name, schema in members.items()},
            choose,
            custom_error_type="unknown_type",
            custom_error_message=f"Input should be an object whose type is one of {known}",
        )

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        return {"anyOf": handler(schema)["oneOf"]}


class OtherType(Shape):
    type: Label


class RepetitionLimits(Shape):
    max_pattern_size: Annotated[int, Field(ge=0, le=1024), WHOLE] = 0  # 0 detects nothing
    min_pattern_size: Count = 0
    min_count: Annotated[int, Field(ge=0, lt=2**32), WHOLE] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size cannot exceed max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self


class SamplingFields(Body):
    """vLLM's names and meanings. A field that is left out takes the checkpoint's default."""

    unsupported: ClassVar[tuple[str, ...]] = (
        *("use_beam_search", "logits_processors"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "chat_template"),
        *("watermarking", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"),
    )

    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=1000), NUMERIC] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), WHOLE] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000), NUMERIC] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Table[Annotated[float, NUMERIC]] = {}
    allowed_token_ids: Annotated[Many[Count], Field(min_length=1)] | None = None
    bad_words: Annotated[Many[Name], Field(max_length=1024)] = []
    logprob_token_ids: Annotated[Many[Count], Field(max_length=256)] = []
    thinking_token_budget: Annotated[int, Field(ge=-1), WHOLE] | None = None
    repetition_detection: RepetitionLimits | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31), WHOLE] = 0
    ignore_eos: bool = False
    stop: str | Many[str] = []
    stop_token_ids: Many[Count] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Json | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63), WHOLE] = 0
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), WHOLE] | None = None
    truncation_side: Literal["left", "right"] = "left"
    request_id: str = ""

    @property
    def stop_strings(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]
