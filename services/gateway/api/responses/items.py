"""The items of a Responses input: what the model reads of each, and how each is stored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from fourstroke.common.formats.base import to_json
from fourstroke.gateway.api.content import AnyPart, Content, OtherPart, TextPart, notice
from fourstroke.gateway.api.responses.builtin_tools import BUILTIN_TOOLS
from fourstroke.gateway.api.responses.tools import AnyTool, callable_tools, flat_name
from fourstroke.gateway.api.sealing import unseal
from fourstroke.gateway.api.tools import custom_arguments
from fourstroke.gateway.api.transcript import Transcript
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import Effort, Verbosity
from fourstroke.gateway.protocol.schema import ByType, Many, Shape

_HOSTED_RESULTS = ("results", "output", "outputs", "result", "error")


class InputItem(Shape):
    id: str = ""

    def add_to(self, transcript: Transcript) -> None:
        """By default the model reads nothing of it."""

    def stored(self) -> Json:
        return {"status": "completed"} | self.model_dump(exclude_none=True)


class MessageItem(InputItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.say("system" if self.role == "developer" else self.role, self.content)

    def stored(self) -> Json:
        parts = [TextPart(text=self.content)] if isinstance(self.content, str) else self.content
        return super().stored() | {
            "content": [_stored_part(part, self.role == "assistant") for part in parts]
        }


class AgentMessageItem(InputItem):
    """A task or an answer that one of Codex's agents sends to another."""

    type: Literal["agent_message"]
    author: str = ""
    recipient: str = ""
    content: Content = ""

    def add_to(self, transcript: Transcript) -> None:
        parts = [TextPart(text=self.content)] if isinstance(self.content, str) else self.content
        heading = f"[From the agent {self.author} to {self.recipient or 'you'}]\n" if self.author else ""
        transcript.say("user", [TextPart(text=heading), *parts])


class Thought(Shape):
    type: str | None = None
    text: str = ""


class ReasoningItem(InputItem):
    type: Literal["reasoning"]
    content: Many[Thought] = Field(default_factory=list)
    summary: Many[Thought] = Field(default_factory=list)
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        content, summary = (
            "\n".join(p.text for p in parts if p.text) for parts in (self.content, self.summary)
        )
        return content or unseal(self.encrypted_content or "") or summary

    def add_to(self, transcript: Transcript) -> None:
        if text := self.text:
            transcript.think(text)


class CallItem(InputItem):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None

    def add_to(self, transcript: Transcript) -> None:
        plain = self.type == "function_call"
        arguments = self.arguments if plain else custom_arguments(self.input or "")
        transcript.call(self.call_id, flat_name(self.name, self.namespace), arguments)


class ResultItem(InputItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.result(self.call_id, self.output)

    def stored(self) -> Json:
        output = self.output if isinstance(self.output, str) else [_stored_part(part) for part in self.output]
        return super().stored() | {"output": output}


class BuiltinCallItem(InputItem):
    model_config = ConfigDict(extra="allow")

    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str = ""

    def add_to(self, transcript: Transcript) -> None:
        name = self.type.removesuffix("_call")
        builtin = BUILTIN_TOOLS[name]
        given = transcript.read_arguments(getattr(self, builtin.field, None))
        arguments = {
            key: value for key, value in given.items() if value not in (None, builtin.implied.get(key))
        }
        transcript.call(self.call_id, name, arguments)


class ShellOutcome(Shape):
    type: str = "exit"
    exit_code: int | None = None


class CommandOutput(Shape):
    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome = Field(default_factory=ShellOutcome)

    @property
    def text(self) -> str:
        ending = (
            "[Timed out]" if self.outcome.type == "timeout" else f"[Exit code {self.outcome.exit_code or 0}]"
        )
        return "\n".join(filter(None, [self.stdout, self.stderr and f"[stderr]\n{self.stderr}", ending]))


class BuiltinResultItem(InputItem):
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output"]
    call_id: str = ""
    status: str = "completed"
    output: str | Many[CommandOutput] = ""

    def add_to(self, transcript: Transcript) -> None:
        texts = [self.output] if isinstance(self.output, str) else [output.text for output in self.output]
        if self.status != "completed" or not any(texts):
            texts.insert(0, f"[The call's status is {self.status}.]")
        # The SDK's local_shell_call_output has the call's id as its own.
        transcript.result(self.call_id or self.id, "\n".join(filter(None, texts)))


class ToolsItem(InputItem):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    role: str | None = None
    execution: str | None = None
    tools: Many[AnyTool] = Field(default_factory=list)

    def add_to(self, transcript: Transcript) -> None:
        if self.type == "tool_search_output":
            names = [origin.flat_name for origin, _, _ in callable_tools(self.tools)]
            transcript.result(self.call_id, "" if names else "No tools were found.", names)


class ReasoningEffort(Shape):
    effort: Effort | None = None


class TextOptions(Shape):
    format: Json = Field(default_factory=lambda: {"type": "text"})
    verbosity: Verbosity | None = None


class SettingsItem(InputItem):
    type: Literal["configuration_update"]
    reasoning: ReasoningEffort = Field(default_factory=ReasoningEffort)
    text: TextOptions | None = None
    tools: Json | None = None

    def add_to(self, transcript: Transcript) -> None:
        if self.tools:
            raise ApiError("This server does not support tools in a configuration_update.", "input")


class ReferenceItem(InputItem):
    type: Literal["item_reference"]
    id: str


class OtherItem(OtherPart, InputItem):
    """Mostly the work of a tool that another provider ran."""

    call_id: str = ""

    def add_to(self, transcript: Transcript) -> None:
        if self.type == "compaction_trigger":
            raise ApiError("This server does not support compaction_trigger items.", "input")
        fields, call_id = self.legible(), self.call_id or self.id
        if self.type.endswith("_output"):
            transcript.result(call_id, self.read() or notice("result"))
        elif not (self.type.endswith("_call") or self.call_id):
            transcript.say("user", [self])
        elif fields or self.call_id:
            results = {key: fields.pop(key) for key in _HOSTED_RESULTS if key in fields}
            name = str(fields.pop("name", self.type.removesuffix("_call")))
            transcript.call(call_id, name, fields.get("arguments", fields))
            if self.type == "image_generation_call":
                transcript.result(call_id, notice("image"))
            elif not self.call_id:  # with one, the result is an item of its own
                transcript.result(call_id, to_json(results))

    def stored(self) -> Json:
        return super().stored() | (
            {"result": notice("image")} if self.type == "image_generation_call" else {}
        )


def _typed(item: Any) -> Any:
    """An id alone is a reference."""
    is_bare = isinstance(item, dict) and "id" in item and not (item.get("type") or item.get("role"))
    return item | {"type": "item_reference"} if is_bare else item


Item = Annotated[
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | ResultItem
    | BuiltinCallItem
    | BuiltinResultItem
    | ToolsItem
    | SettingsItem
    | ReferenceItem
    | OtherItem,
    ByType(),
    BeforeValidator(_typed),
]


def _stored_part(part: AnyPart, is_answer: bool = False) -> Json:
    """An attachment that the model cannot read is not worth its room in Redis."""
    text = part.read()
    if text is None and part.type in ("input_image", "input_file"):
        return {"type": part.type, "detail": "auto"}
    if part.type == "redacted_thinking":  # in an answer, it gets no notice
        return {"type": part.type}
    if text is not None and not isinstance(part, TextPart):
        return part.model_dump(exclude_none=True)
    text = notice(part.type) if text is None else text
    return (
        {"type": "output_text", "text": text, "annotations": []}
        if is_answer
        else {"type": "input_text", "text": text}
    )
