"""The body of a chat completion."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fourstroke.gateway.api.chat.tools import AllowedChoice, ChatTool, NamedChoice
from fourstroke.gateway.api.choices import ChoicesBody
from fourstroke.gateway.api.content import Content, TextPart
from fourstroke.gateway.api.tools import custom_arguments
from fourstroke.gateway.api.transcript import Transcript
from fourstroke.gateway.protocol.errors import ApiError, quote
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import (
    Conversation,
    Effort,
    GenerationRequest,
    Message,
    Script,
    ToolChoice,
    Verbosity,
)
from fourstroke.gateway.protocol.schema import Body, ByType, Count, Many, Shape, TokenId


class CalledFunction(Shape):
    name: str = ""
    arguments: Any = None


class CalledCustom(Shape):
    name: str = ""
    input: str = ""


class ToolCall(Shape):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @model_validator(mode="after")
    def _names_a_tool(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError("A tool call needs a function")
        return self

    def add_to(self, transcript: Transcript) -> None:
        if self.custom:
            transcript.call(self.id, self.custom.name, custom_arguments(self.custom.input))
        elif self.function:
            transcript.call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    refusal: str = ""
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None
    tool_call_id: str = ""
    name: str = ""
    tools: Many[ChatTool] = Field(default_factory=list)

    def add_to(self, transcript: Transcript, index: int) -> None:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            param = f"messages[{index}].content"
            raise ApiError(f"{param} is missing; a {self.role} message needs it.", param)
        if self.role == "tool":
            transcript.result(self.tool_call_id, self.content, name=self.name)
        elif self.role == "assistant":
            self._add_answer(transcript)
        else:
            transcript.say("user" if self.role == "user" else "system", self.content, self.name)

    def _add_answer(self, transcript: Transcript) -> None:
        transcript.begin("assistant", self.name)
        content = self.content
        reasoning = self.reasoning_content or self.reasoning or self.reasoning_content
        if reasoning is not None:
            transcript.think(reasoning)
        if reasoning and not isinstance(content, str):  # some clients send it both ways
            content = [part for part in content if part.read() != reasoning or isinstance(part, TextPart)]
        transcript.say("assistant", content)
        transcript.say("assistant", self.refusal)
        for call in self.tool_calls:
            call.add_to(transcript)
        if self.function_call and not self.tool_calls:
            transcript.call("", self.function_call.name, self.function_call.arguments)


class ThinkingSwitch(Shape):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    clear_thinking: bool | None = None
    budget_tokens: Count | None = None

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"


class ConversationFields(Body):
    messages: Annotated[Many[ChatMessage], Field(min_length=1)]
    tools: Many[ChatTool] = Field(default_factory=list)
    thinking: ThinkingSwitch | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Many[Json] | None = None
    verbosity: Verbosity | None = None

    @cached_property
    def all_tools(self) -> list[ChatTool]:
        return [*self.tools, *(tool for message in self.messages for tool in message.tools)]

    @cached_property
    def history(self) -> list[Message]:
        self._refuse_new_attachment()
        transcript = Transcript()
        for index, message in enumerate(self.messages):
            message.add_to(transcript, index)
        return transcript.messages()

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(problem, "continue_final_message")
        kept = {"clear_thinking": self.thinking.clear_thinking} if self.thinking else {}
        return Conversation(
            self.history,
            [tool.definition() for tool in self.all_tools],
            thinking=self.thinking.enabled if self.thinking else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            effort=self.reasoning_effort,
            template_variables=kept | {"documents": self.documents} | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            verbosity=self.verbosity,
        )

    def _refuse_new_attachment(self) -> None:
        """Its sender can still leave it out. One in the history, or after a tool's result, gets a notice."""
        last, index = self.messages[-1], len(self.messages) - 1
        before = next((message.role for message in reversed(self.messages) if message.role != "user"), None)
        if last.role != "user" or isinstance(last.content, str) or before == "tool":
            return
        if part := next((part for part in last.content if part.read() is None), None):
            param = f"messages[{index}].content"
            problem = f"{param} has a part of type {quote(part.type)}, but this model reads only text."
            raise ApiError(problem, param)


class ChatBody(ChoicesBody, ConversationFields):
    unsupported = (
        *ChoicesBody.unsupported,
        "functions",
        "function_call",
        "audio",
        "web_search_options",
        "moderation",
    )

    tool_choice: ToolChoice | Annotated[NamedChoice | AllowedChoice, ByType()] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Count = 0
    add_special_tokens: bool = False
    include_reasoning: bool = True
    echo: bool = False
    return_prompt_text: bool = False
    modalities: Many[Literal["text"]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _score_what_is_echoed(self) -> Self:
        if self.echo and self.logprobs and self.prompt_logprobs is None and not self.stream:
            self.prompt_logprobs = self.top_logprobs
        return self

    @property
    def echoed(self) -> str:
        """The last message, if the reply is by the same speaker."""
        last = self.history[-1]
        goes_on = self.continue_final_message or self.add_generation_prompt is False
        return last.content if self.echo and (goes_on or last.role == "assistant") else ""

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
    output: str | Many[TokenId]
    ended_by: Literal["eos", "length"] = "eos"

    def to_request(self) -> GenerationRequest:
        if self.logprobs or self.prompt_logprobs is not None:
            param = "logprobs" if self.logprobs else "prompt_logprobs"
            raise ApiError(f"A replay runs no model, so it has no {param}.", param)
        return replace(super().to_request(), script=Script(self.output, self.ended_by, self.n))
