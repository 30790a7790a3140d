"""The turns of Anthropic's Messages API, and their blocks."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from fourstroke.common.formats.base import to_json
from fourstroke.gateway.api.content import (
    AnyPart,
    Content,
    OtherPart,
    TextPart,
    ThinkingPart,
    notice,
)
from fourstroke.gateway.api.messages.tools import ToolChangeBlock
from fourstroke.gateway.api.transcript import Transcript
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.request import Effort
from fourstroke.gateway.protocol.schema import ByType, Many, Shape

_FAILED = "[The tool reported an error.] "


class ToolUseBlock(Shape):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str = ""
    name: str
    input: Any = None


class ToolResultBlock(Shape):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False

    def add_to(self, transcript: Transcript) -> None:
        marks = [TextPart(text=_FAILED)] if self.is_error else []
        parts = [TextPart(text=self.content)] if isinstance(self.content, str) else self.content
        transcript.result(self.tool_use_id, [*marks, *parts])


Block = AnyPart | ToolUseBlock | ToolResultBlock | ToolChangeBlock


class TurnConfig(Shape):
    effort: Effort | None = None


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[Block, ByType()]] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = Field(default_factory=TurnConfig)

    @property
    def blocks(self) -> Sequence[Block]:
        return [TextPart(text=self.content)] if isinstance(self.content, str) else self.content

    def add_to(self, transcript: Transcript) -> None:
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ApiError("A user message has no content.", "messages")
        if self.role == "assistant":
            transcript.begin("assistant")
        said: list[AnyPart] = []
        answers = False
        for block in self.blocks:
            match block:
                case ToolChangeBlock():
                    pass
                case ToolUseBlock():
                    transcript.call(block.id, block.name, block.input)
                case ToolResultBlock():
                    block.add_to(transcript)
                    answers = True
                case OtherPart() if block.type.endswith("_tool_result"):  # of a tool that a provider ran
                    found = block.legible()
                    text = to_json(found.get("content", found)) if found else notice("result")
                    transcript.result(str(getattr(block, "tool_use_id", "")), text)
                case ThinkingPart() if self.role == "assistant":
                    transcript.think(block.read())
                case _ if self.role == "assistant":
                    transcript.say("assistant", [block])
                case _:
                    said.append(block)
        if any(part.read() != "" for part in said) or (self.role == "user" and not answers):
            transcript.say(self.role, said)
