"""The body of Anthropic's Messages API."""

import re
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.api.chat.body import ThinkingSwitch
from fourstroke.gateway.api.content import TextPart, read_texts
from fourstroke.gateway.api.messages.blocks import Turn, TurnConfig
from fourstroke.gateway.api.messages.tools import AnyTool, ToolChangeBlock, TypedTool, describe_tools
from fourstroke.gateway.api.tools import cannot_host, check_hosted
from fourstroke.gateway.api.transcript import Transcript
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import (
    Conversation,
    GenerationRequest,
    Message,
    TextTooLong,
    ToolChoice,
)
from fourstroke.gateway.protocol.schema import Body, Count, Many, Positive, SamplingFields, Shape

# Claude Code opens its system prompt with a line that changes with each request and would spoil the prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_MODES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class MessagesThinking(ThinkingSwitch):
    display: str = "summarized"


class Resumption(Shape):
    type: Literal["disabled"]


class ToolPolicy(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Shape):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class KeptThinking(Shape):
    type: Literal["all", "thinking_turns"]
    value: Positive = 1


class ContextEdit(Shape):
    type: Annotated[str, Field(pattern="^clear_thinking")]
    keep: Literal["all"] | KeptThinking = Field(default_factory=lambda: KeptThinking(type="thinking_turns"))

    @property
    def turns(self) -> int | None:
        return None if self.keep == "all" or self.keep.type == "all" else self.keep.value


class ContextManagement(Shape):
    edits: Many[ContextEdit] = Field(default_factory=list)

    def template_variables(self) -> Json:
        """Claude Code asks to keep all thinking, which also keeps the cached prefix across user turns."""
        return {"clear_thinking": False} if self.edits and self.edits[-1].turns != 1 else {}

    def clear_thinking(self, messages: Sequence[Message]) -> None:
        if self.edits and (kept := self.edits[-1].turns):
            turns, is_answering = 0, False
            for message in reversed(messages):
                if message.role == "assistant":
                    turns, is_answering = turns + (not is_answering), True
                    message.reasoning = message.reasoning if turns <= kept else None
                is_answering &= message.role != "user"


class CountTokensBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = ("thread", "output_config.task_budget")

    messages: Annotated[Many[Turn], Field(min_length=1)]
    system: str | Many[TextPart] = ""
    tools: Many[AnyTool] = Field(default_factory=list)
    mcp_servers: Many[Json] = Field(default_factory=list)
    thinking: MessagesThinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        messages = self._messages()
        if not messages:
            raise ApiError("messages holds nothing to answer.", "messages")
        last = messages[-1]
        prefilled = last.role == "assistant" and not last.calls and bool(last.content)
        if last.role == "assistant" and not (last.calls or prefilled) and len(messages) > 1:
            messages.pop()  # an empty prefill asks for an ordinary turn
        self.context_management.clear_thinking(messages)
        changes = [
            block for turn in self.messages for block in turn.blocks if isinstance(block, ToolChangeBlock)
        ]
        tools = describe_tools(self.tools, changes)
        check_hosted(["mcp_servers"] if self.mcp_servers else [], tools)
        efforts = [turn.output_config.effort for turn in reversed(self.messages)]
        return Conversation(
            messages,
            tools,
            thinking=self.thinking.enabled if self.thinking else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            effort=next(filter(None, efforts), self.output_config.effort),
            template_variables=self.context_management.template_variables() | self.chat_template_kwargs,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )

    def _messages(self) -> list[Message]:
        transcript = Transcript()
        asked = max((place for place, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for place, turn in enumerate(self.messages):
            if not (turn.role == "system" and turn.clear_at == "next_user_message" and place < asked):
                turn.add_to(transcript)
        if sum(map(len, texts := read_texts(self.system))) > MOST_CHARACTERS:
            raise TextTooLong("system")
        system = Message("system").with_parts(_BILLING_LINE.sub("", text) for text in texts)
        return [system, *transcript.messages()] if system.content else transcript.messages()


class MessagesBody(SamplingFields, CountTokensBody):
    unsupported = (
        *SamplingFields.unsupported,
        *CountTokensBody.unsupported,
        *("compaction", "repetition_detection"),
    )

    max_tokens: Count
    stop: str | Many[str] = Field(default_factory=list, alias="stop_sequences")
    tool_choice: ToolPolicy = Field(default_factory=ToolPolicy)
    output_format: OutputFormat | None = None
    resumption: Resumption | None = None

    def to_request(self) -> GenerationRequest:
        policy, shape = self.tool_choice, self.output_config.format or self.output_format
        if policy.type == "tool" and policy.name is None:
            raise ApiError("tool_choice.name is missing; it says which tool to call.", "tool_choice.name")
        for tool in self.tools if policy.type == "tool" else ():
            if isinstance(tool, TypedTool) and tool.is_hosted and tool.name == policy.name:
                raise cannot_host(tool.type, "tool_choice")
        return GenerationRequest(
            self.conversation(),
            self,
            self.max_tokens,
            response_format={"type": shape.type, "json_schema": {"schema": shape.json_schema}}
            if shape
            else None,
            tool_choice=_MODES[policy.type],
            named_tool=policy.name if policy.type == "tool" else None,
            parallel_tool_calls=not policy.disable_parallel_tool_use,
        )
