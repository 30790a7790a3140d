"""The body of OpenAI's Responses API."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from fourstroke.gateway.api.chat.body import RefusalPart, TextPart
from fourstroke.gateway.api.responses.tools import AnyTool, Toolbox, custom_arguments, flat_name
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
from fourstroke.gateway.protocol.schema import ByType, Count, Many, OtherType, SamplingFields, Shape

Content = str | Many[Annotated[TextPart | RefusalPart | OtherType, ByType()]]


class MessageItem(Shape):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class Thought(Shape):
    text: str = ""


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: Many[Thought] = Field(default_factory=list)
    summary: Many[Thought] = Field(default_factory=list)


class CallItem(Shape):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str = ""

    def call(self) -> FunctionCall:
        plain = self.type == "function_call"
        arguments = read_arguments(self.arguments) if plain else custom_arguments(self.input)
        return FunctionCall(self.call_id, flat_name(self.name, self.namespace), arguments)


class ResultItem(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""


class ToolsItem(Shape):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Many[AnyTool] = Field(default_factory=list)


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem | OtherType, ByType()]


class ChosenTool(Shape):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolSubset(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Annotated[ChosenTool | OtherType, ByType()]]


class ReasoningOptions(Shape):
    effort: Effort | None = None


class TextOptions(Shape):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class ResponsesBody(SamplingFields):
    unsupported = (*SamplingFields.unsupported, "background", "conversation", "prompt", "top_logprobs")

    input: str | Many[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Many[AnyTool] = Field(default_factory=list)
    tool_choice: ToolChoice | Annotated[ChosenTool | ToolSubset, ByType()] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Many[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @cached_property
    def toolbox(self) -> Toolbox:
        added = [tool for item in self._items if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *added])

    @cached_property
    def messages(self) -> list[Message]:
        """The input. Reasoning, text and calls come as separate items, and make one assistant message."""
        messages: list[Message] = []

        def assistant(thinks_first: bool = False) -> Message:
            last = messages[-1] if messages else None
            if last is None or last.role != "assistant" or (thinks_first and (last.content or last.calls)):
                messages.append(Message("assistant"))
            return messages[-1]

        for item in self._items:
            match item:
                case MessageItem(role="assistant"):
                    assistant().content += _text(item.content)
                case MessageItem():
                    messages.append(Message("user" if item.role == "user" else "system", _text(item.content)))
                case ReasoningItem() if text := "".join(part.text for part in item.content or item.summary):
                    message = assistant(thinks_first=True)
                    message.reasoning = (message.reasoning or "") + text
                case CallItem():
                    assistant().calls.append(item.call())
                case ResultItem():
                    messages.append(Message("tool", _text(item.output), call_id=item.call_id))
                case OtherType(type="item_reference"):
                    problem = "Items cannot be referred to; send them whole, or use previous_response_id."
                    raise ApiError(problem, "input")
        return messages

    def to_request(self, history: Sequence[Message]) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise ApiError("Responses carry no logprobs here; chat completions do.", "include")
        if not (history or self.messages):
            raise ApiError("input is missing or holds no message.", "input")
        instructions = [Message("system", self.instructions)] if self.instructions else []
        conversation = Conversation(
            order_results([*instructions, *history, *self.messages]),
            self.toolbox.definitions,
            effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
        )
        shape = self.text.format
        request = GenerationRequest(
            conversation,
            self,
            self.max_output_tokens,
            response_format=None
            if shape == {"type": "text"}
            else {"type": shape.get("type"), "json_schema": shape},
            parallel_tool_calls=self.parallel_tool_calls,
        )
        match self.tool_choice:
            case ChosenTool(name=name, namespace=namespace):
                return replace(request, tool_choice="required", named_tool=flat_name(name, namespace))
            case ToolSubset(mode=mode, tools=tools):
                names = (flat_name(t.name, t.namespace) for t in tools if isinstance(t, ChosenTool))
                return replace(request, tool_choice=mode, allowed_tools=frozenset(names))
            case mode:
                return replace(request, tool_choice=mode)

    @property
    def _items(self) -> Sequence[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "".join(
        unseen(part.type.removeprefix("input_")) if isinstance(part, OtherType) else part.text
        for part in content
    )
