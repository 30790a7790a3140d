"""The items of a response's output, one for each part of the reply."""

from dataclasses import dataclass, field

from fourstroke.gateway.api.responses.builtin_tools import BUILTIN_TOOLS
from fourstroke.gateway.api.responses.tools import Origin
from fourstroke.gateway.api.sealing import seal
from fourstroke.gateway.api.tools import InputReader, custom_input
from fourstroke.gateway.engine.reply import ReplyPart
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import read_arguments

# For each type of item that streams its text: the stem of its events, and the field that holds that text.
STREAMED = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def item_type(part: ReplyPart, origin: Origin) -> str:
    call = "custom_tool_call" if origin.type == "custom" else f"{origin.type}_call"
    return {"reasoning": "reasoning", "content": "message", "call": call}[part.kind]


@dataclass
class OutputItem:
    part: ReplyPart
    origin: Origin
    type: str
    id: str
    index: int
    has_summary: bool = False
    is_sealed: bool = False
    logprobs: list[Json] | None = None
    reader: InputReader = field(default_factory=InputReader)

    @property
    def text(self) -> str:
        return custom_input(self.part.text) if self.type == "custom_tool_call" else self.part.text

    def content(self, text: str) -> Json:
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        scored = {} if self.logprobs is None else {"logprobs": self.logprobs if text else []}
        return {"type": "output_text", "text": text, "annotations": [], **scored}

    def describe(self, status: str) -> Json:
        item: Json = {"id": self.id, "type": self.type, "status": status}
        text = "" if status == "in_progress" else self.text
        if self.part.kind == "call":
            return item | {"call_id": self.part.call_id} | self._call(text)
        item["content"] = [self.content(text)] if text else []
        if self.type == "message":
            return item | {"role": "assistant"}
        item["summary"] = [summary_part(text)] if text and self.has_summary else []
        return item | ({"encrypted_content": seal(text)} if text and self.is_sealed else {})

    def _call(self, text: str) -> Json:
        origin = self.origin
        if self.type in STREAMED:
            namespace = {"namespace": origin.namespace} if origin.namespace else {}
            return {"name": origin.name, STREAMED[self.type][1]: text, **namespace}
        builtin = BUILTIN_TOOLS[origin.type]
        call: Json = {builtin.field: builtin.implied | read_arguments(self.part.text)}
        return call | ({"execution": "client"} if origin.type == "tool_search" else {})


def summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}
