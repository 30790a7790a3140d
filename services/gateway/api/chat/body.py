"""The body of a chat completion."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from fourstroke.gateway.api.choices import ChoicesBody
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import (
    Conversation,
    Effort,
    FunctionCall,
    GenerationRequest,
    Message,
    Script,
    ToolChoice,
    describe_tool,
    read_arguments,
)
from fourstroke.gateway.protocol.schema import Body, ByType, Count, Many, Name, OtherType, Shape


class TextPart(Shape):
    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class RefusalPart(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ToolReferencePart(Shape):
    type: Literal["tool_reference"]
    name: str


class CalledFunction(Shape):
    name: str = ""
    arguments: Any = None


class ToolCall(Shape):
    id: str = ""
    function: CalledFunction


class ChatMessage(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[TextPart | RefusalPart | ToolReferencePart | OtherType, ByType()]] = ""
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""

    def message(self, index: int) -> Message:
        param = f"messages[{index}].content"
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ApiError(f"{param} is missing; a {self.role} message needs it.", param)
        texts, revealed = [self.content] if isinstance(self.content, str) else [], []
        for part in () if isinstance(self.content, str) else self.content:
            if isinstance(part, TextPart | RefusalPart):
                texts.append(part.text)
            elif isinstance(part, ToolReferencePart) and self.role == "tool":
                revealed.append(part.name)
            else:
                problem = f"{param} has a part of type {quote(part.type)}, but this model reads only text."
                raise ApiError(problem, param)
        role = "system" if self.role == "developer" else self.role
        message = Message(
            role, "".join(texts), call_id=self.tool_call_id, revealed_tools=revealed, name=self.name
        )
        if role == "assistant":
            message.reasoning = self.reasoning_content or self.reasoning or self.reasoning_content
            message.calls = [
                FunctionCall(call.id, call.function.name, read_arguments(call.function.arguments))
                for call in self.tool_calls
            ]
        return message


class Function(Shape):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    _order: list[str] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Templates write a tool's keys in the order that the client gave them."""
        function = validate(data)
        function._order = [key for key in data if key in cls.model_fields]
        return function

    def definition(self) -> Json:
        return describe_tool(**{key: getattr(self, key) for key in self._order})


class FunctionTool(Shape):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool | None = None


class FunctionName(Shape):
    name: str


class NamedChoice(Shape):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Many[NamedChoice]


class AllowedChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ThinkingSwitch(Shape):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    clear_thinking: bool | None = None

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"


class ConversationFields(Body):
    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    tools: Many[FunctionTool] = Field(default_factory=list)
    thinking: ThinkingSwitch | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(problem, "continue_final_message")
        kept = {"clear_thinking": self.thinking.clear_thinking} if self.thinking else {}
        return Conversation(
            [message.message(index) for index, message in enumerate(self.messages)],
            [t.function.definition() | describe_tool(defer_loading=t.defer_loading) for t in self.tools],
            thinking=self.thinking.enabled if self.thinking else None,
            effort=self.reasoning_effort,
            template_variables=kept | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(ChoicesBody, ConversationFields):
    unsupported = (*ChoicesBody.unsupported, "functions", "audio", "echo", "web_search_options")

    tool_choice: ToolChoice | Annotated[NamedChoice | AllowedChoice, ByType()] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Count = 0
    add_special_tokens: bool = False
    include_reasoning: bool = True

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        request = GenerationRequest(
            self.conversation(),
            self,
            self.max_tokens,
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            routed_experts_start=self.routed_experts_start,
            add_special_tokens=self.add_special_tokens,
            response_format=self.response_format,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        match self.tool_choice:
            case NamedChoice(function=function):
                return replace(request, tool_choice="required", named_tool=function.name)
            case AllowedChoice(allowed_tools=allowed):
                names = frozenset(tool.function.name for tool in allowed.tools)
                return replace(request, tool_choice=allowed.mode, allowed_tools=names)
            case mode:
                return replace(request, tool_choice=mode)


class ReplayBody(ChatBody):
    output: str | Many[Count]
    ended_by: Literal["eos", "length"] = "eos"

    def to_request(self) -> GenerationRequest:
        if self.logprobs or self.prompt_logprobs is not None:
            param = "logprobs" if self.logprobs else "prompt_logprobs"
            raise ApiError(f"A replay runs no model, so it has no {param}.", param)
        return replace(super().to_request(), script=Script(self.output, self.ended_by))
