"""The body of Anthropic's Messages API."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from fourstroke.gateway.api.chat.body import ThinkingSwitch
from fourstroke.gateway.api.messages.tools import AnyTool, ToolChangeBlock, describe_tools
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import (
    Conversation,
    Effort,
    FunctionCall,
    GenerationRequest,
    Message,
    ToolChoice,
    order_results,
    read_arguments,
    unseen,
)
from fourstroke.gateway.protocol.schema import Body, ByType, Count, Many, OtherType, SamplingFields, Shape

# Claude Code opens its system prompt with a line that changes with each request and would spoil the prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_MODES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class TextBlock(Shape):
    type: Literal["text"]
    text: str


class ThinkingBlock(Shape):
    type: Literal["thinking"]
    thinking: str = ""


class ToolUseBlock(Shape):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Any = None


class ToolReferenceBlock(Shape):
    type: Literal["tool_reference"]
    tool_name: str


class ToolResultBlock(Shape):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: str | Many[Annotated[TextBlock | ToolReferenceBlock | OtherType, ByType()]] = ""

    def message(self) -> Message:
        blocks = _as_blocks(self.content)
        revealed = [block.tool_name for block in blocks if isinstance(block, ToolReferenceBlock)]
        return Message("tool", _visible_text(blocks), call_id=self.tool_use_id, revealed_tools=revealed)


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock | OtherType


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[Block, ByType()]] = ""

    def messages(self) -> Iterator[Message]:
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ApiError("A user message has no content.", "messages")
        blocks = _as_blocks(self.content)
        if self.role == "assistant":
            # What else an assistant turn may hold, such as a hosted tool's work, was never this model's.
            thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
            uses = [block for block in blocks if isinstance(block, ToolUseBlock)]
            yield Message(
                "assistant",
                "".join(block.text for block in blocks if isinstance(block, TextBlock)),
                "".join(thoughts) if thoughts else None,
                [FunctionCall(use.id, use.name, read_arguments(use.input)) for use in uses],
            )
            return
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        yield from (result.message() for result in results)
        if (text := _visible_text(blocks)) or (self.role == "user" and not results):
            yield Message(self.role, text)


class ToolPolicy(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Shape):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(Shape):
    type: str
    keep: Any = None


class ContextManagement(Shape):
    edits: Many[ContextEdit] = Field(default_factory=list)

    def template_variables(self) -> Json:
        """Claude Code asks to keep all thinking, which also keeps the cached prefix across user turns."""
        keeps = [edit.keep for edit in self.edits if edit.type.startswith("clear_thinking")]
        return {"clear_thinking": False} if "all" in keeps or {"type": "all"} in keeps else {}


class CountTokensBody(Body):
    messages: Annotated[Many[Turn], Field(min_length=1)]
    system: str | Many[TextBlock] = ""
    tools: Many[AnyTool] = Field(default_factory=list)
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        system = "".join(_BILLING_LINE.sub("", text) for text in texts)
        messages = [Message("system", system)] if system else []
        messages += order_results([message for turn in self.messages for message in turn.messages()])
        if not messages:
            raise ApiError("messages holds nothing to answer.", "messages")
        last = messages[-1]
        prefilled = last.role == "assistant" and not last.calls and bool(last.content)
        if last.role == "assistant" and not (last.calls or prefilled) and len(messages) > 1:
            messages.pop()  # an empty prefill asks for an ordinary turn
        blocks = [block for turn in self.messages for block in _as_blocks(turn.content)]
        return Conversation(
            messages,
            describe_tools(self.tools, [block for block in blocks if isinstance(block, ToolChangeBlock)]),
            thinking=self.thinking.enabled if self.thinking else None,
            effort=self.output_config.effort,
            template_variables=self.context_management.template_variables() | self.chat_template_kwargs,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )


class MessagesBody(SamplingFields, CountTokensBody):
    max_tokens: Count
    stop: str | Many[str] = Field(default_factory=list, alias="stop_sequences")
    tool_choice: ToolPolicy = Field(default_factory=ToolPolicy)
    output_format: OutputFormat | None = None

    def to_request(self) -> GenerationRequest:
        policy, shape = self.tool_choice, self.output_config.format or self.output_format
        if policy.type == "tool" and policy.name is None:
            raise ApiError("tool_choice.name is missing; it says which tool to call.", "tool_choice.name")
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


def _as_blocks(content: str | Sequence[Shape]) -> Sequence[Shape]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def _visible_text(blocks: Sequence[Shape]) -> str:
    return "".join(
        block.text if isinstance(block, TextBlock) else unseen(block.type)
        for block in blocks
        if isinstance(block, TextBlock | OtherType)
    )
