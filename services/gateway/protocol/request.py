"""The one request that every wire format translates into."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json, parse_json
from fourstroke.gateway.protocol.schema import SamplingFields

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
ToolChoice = Literal["auto", "none", "required"]
Prompt = str | list[int]


class TextTooLong(ApiError):
    """Agents take it for an overflow of the context, which it surely is."""

    def __init__(self, param: str) -> None:
        problem = f"The prompt is too long: it has over {MOST_CHARACTERS} characters."
        super().__init__(problem, param, code="context_length_exceeded")


@dataclass(frozen=True)
class FunctionCall:
    id: str
    name: str
    arguments: Json


@dataclass
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: list[FunctionCall] = field(default_factory=list)
    call_id: str = ""  # of the call that a tool message answers
    revealed_tools: Sequence[str] = ()  # deferred tools that a tool message brings into view
    name: str = ""  # of the speaker
    parts: Sequence[str] = ()  # of the content, if it has several; the template decides what joins them

    def with_parts(self, texts: Iterable[str]) -> "Message":
        parts = [text for text in texts if text]
        return replace(self, content="\n".join(parts), parts=parts if len(parts) > 1 else ())


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    # Each has a name, and may have description, parameters, strict and defer_loading. Key order is rendered.
    tools: Sequence[Json] = ()
    thinking: bool | None = None
    thinking_budget: int | None = None  # in tokens; `thinking_token_budget` outranks it
    effort: Effort | None = None
    template_variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    verbosity: Verbosity | None = None
    drops_oldest: bool = False  # messages, as many as it takes to fit the context


@dataclass(frozen=True)
class Script:
    """What to pretend that the model wrote."""

    output: Prompt
    ended_by: Literal["eos", "length"]
    choices: int = 1  # each of which decodes all of it


@dataclass(frozen=True)
class GenerationRequest:
    source: Conversation | Sequence[Prompt]
    sampling: SamplingFields
    max_tokens: int | None  # None: the checkpoint's default, or as many as fit
    n: int = 1
    logprobs: int | None = None  # alternatives per scored token; None scores nothing
    prompt_logprobs: int | None = None
    routed_experts_start: int | None = None  # None: the reply has no place for them
    add_special_tokens: bool = False
    response_format: Json | None = None  # as chat completions write it
    tool_choice: ToolChoice = "auto"
    named_tool: str | None = None
    allowed_tools: frozenset[str] | None = None  # all are shown, but only these may be called
    parallel_tool_calls: bool = True
    script: Script | None = None
    default_max_tokens: int | None = None  # the route's own, which the checkpoint's can only lower


def read_arguments(arguments: Any) -> Json:
    """A call's arguments as an object. History is resent on every turn, so nothing in it is refused."""
    if isinstance(arguments, str):
        if not arguments.strip():
            return {}
        try:
            parsed = parse_json(arguments.encode())
        except ValueError:
            parsed = None
        return parsed if isinstance(parsed, dict) else {"arguments": arguments}
    if arguments is None or isinstance(arguments, dict):
        return arguments or {}
    return {"arguments": arguments}


def describe_tool(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
