"""The body of OpenAI's Responses API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fourstroke.gateway.api.responses.builtin_tools import BUILTIN_TOOLS
from fourstroke.gateway.api.responses.items import Item, MessageItem, ReasoningEffort, TextOptions
from fourstroke.gateway.api.responses.tools import HOSTED, AnyTool, flat_name
from fourstroke.gateway.api.tools import cannot_host
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import Conversation, GenerationRequest, ToolChoice
from fourstroke.gateway.protocol.schema import (
    Body,
    ByType,
    Count,
    Many,
    OtherType,
    SamplingFields,
    Shape,
    Table,
)


class ChosenTool(Shape):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolSubset(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Annotated[ChosenTool | OtherType, ByType()]]


class ReasoningOptions(ReasoningEffort):
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None

    def template_variables(self) -> Json:
        return {} if self.context in (None, "auto") else {"clear_thinking": self.context == "current_turn"}


class InputTokensBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = (
        "conversation",
        "prompt",
        "personality",
        "reasoning.experimental",
        "previous_input_messages",
    )

    input: str | Many[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    tools: Many[AnyTool] = Field(default_factory=list)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json = Field(default_factory=dict)

    @property
    def items(self) -> Sequence[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input


class ResponsesBody(SamplingFields, InputTokensBody):
    unsupported = (
        *SamplingFields.unsupported,
        *InputTokensBody.unsupported,
        *("background", "context_management", "moderation", "prompt_cache_options.prewarm"),
        *("enable_response_messages", "repetition_detection"),
    )

    store: bool = True
    tool_choice: ToolChoice | Annotated[ChosenTool | ToolSubset | OtherType, ByType()] = "auto"
    parallel_tool_calls: bool = True
    include: Many[str] = Field(default_factory=list)
    include_reasoning: bool = True
    top_logprobs: Count = 0
    metadata: Table[str] = Field(default_factory=dict)

    @property
    def wants_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or self.top_logprobs > 0

    def to_request(self, conversation: Conversation, answer_format: Json) -> GenerationRequest:
        request = GenerationRequest(
            conversation,
            self,
            self.max_output_tokens,
            logprobs=self.top_logprobs if self.wants_logprobs else None,
            response_format=None
            if answer_format == {"type": "text"}
            else {"type": answer_format.get("type"), "json_schema": answer_format},
            parallel_tool_calls=self.parallel_tool_calls,
        )
        match self.tool_choice:
            case ToolSubset(mode=mode, tools=tools):
                usable = [tool for tool in tools if not HOSTED.fullmatch(tool.type)] or tools
                return replace(request, tool_choice=mode, allowed_tools=frozenset(map(_chosen_name, usable)))
            case ChosenTool() | OtherType() as tool:
                return replace(request, tool_choice="required", named_tool=_chosen_name(tool))
            case mode:
                return replace(request, tool_choice=mode)


def _chosen_name(tool: ChosenTool | OtherType) -> str:
    if isinstance(tool, ChosenTool):
        return flat_name(tool.name, tool.namespace)
    if HOSTED.fullmatch(tool.type):
        raise cannot_host(tool.type, "tool_choice")
    if tool.type not in BUILTIN_TOOLS:
        raise ApiError(f"This server cannot call a tool of type {quote(tool.type)}.", "tool_choice")
    return tool.type
