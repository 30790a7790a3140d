"""A checkpoint's chat template: what it can express, and a conversation in the form that it expects."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from jinja2 import TemplateSyntaxError

from fourstroke.common.checkpoint import TOOL_TEMPLATE, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.gateway.inputs.prompts.parts import find_part_separator
from fourstroke.gateway.inputs.prompts.sandbox import Sandbox
from fourstroke.gateway.inputs.prompts.tool_text import spell_out_tools
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary, Segment
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import Conversation, Effort, Message
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import (
    CALL_FORMAT_JSON,
    CALL_FORMAT_TAGS,
    THINKING_OPEN,
    THINKING_OPTIONAL,
    THINKING_UNSPECIFIED,
    Thinking,
)

_EFFORTS: tuple[str, ...] = get_args(Effort)[1:]  # rising; "none" is a switch, not a level
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class Rendering:
    segments: list[Segment]
    thinking: Thinking.ValueType


class ChatTemplate:
    def __init__(
        self,
        source: str,
        vocabulary: PromptVocabulary,
        named_tokens: dict[str, str],
        settings: GatewaySettings,
    ) -> None:
        try:
            self._sandbox = Sandbox(source, vocabulary, named_tokens)
        except TemplateSyntaxError as error:
            raise StartupError(f"The chat template is invalid at line {error.lineno}: {error}") from None
        self.part_separator = find_part_separator(self._sandbox.render)
        self._defaults = settings.default_chat_template_kwargs or {}
        self._efforts = [effort for effort in _EFFORTS if effort in self._sandbox.literals]
        self._reasons = "think>" in source or settings.reasoning_parser is not None
        self.shows_tools = "<tool_call>" in source and "tools" in source
        self._reveals_tools = self.shows_tools and "tool_reference" in source
        parser = settings.tool_call_parser
        uses_tags = parser.startswith("glm") if parser else "<arg_key>" in source
        self.call_format = CALL_FORMAT_TAGS if uses_tags else CALL_FORMAT_JSON

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        vocabulary: PromptVocabulary,
        settings: GatewaySettings,
        name: str = "default",
    ) -> "ChatTemplate | None":
        source = _find_sources(checkpoint, settings.chat_template).get(name)
        named_tokens = checkpoint.tokenizer_files.named_tokens
        return None if source is None else cls(source, vocabulary, named_tokens, settings)

    def render(self, conversation: Conversation) -> Rendering:
        messages, tools = list(conversation.messages), conversation.tools
        if not self._reveals_tools:
            messages = [_without_references(message) for message in messages]
        if not self.shows_tools:
            messages, tools = spell_out_tools(messages, tools, self.call_format), ()
        prefill = messages[-1].content if conversation.continue_final_message else None
        # The trailing space shows whether the template trims the message.
        end_mark = f"#{secrets.randbits(96)}# "
        if prefill is not None:
            messages[-1] = replace(messages[-1], content=prefill + end_mark)

        variables = {"documents": None} | self._switches(conversation)
        variables |= {
            "messages": [entry for message in messages for entry in _entries(message)],
            "tools": [{"type": "function", "function": tool} for tool in tools] or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            text = self._sandbox.render(variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise ApiError(f"The chat template cannot render these messages: {error}", "messages") from None
        if prefill is not None:
            text = _cut_at(end_mark, text)
        return Rendering(self._sandbox.split(text), self._thinking(text, prefill or ""))

    def _switches(self, conversation: Conversation) -> Json:
        """Later sources win: the server's defaults, the request's fields, its template variables."""
        given = conversation.template_variables
        if taken := [name for name in _OWN_VARIABLES if given.get(name) is not None]:
            raise ApiError(f"Set {taken[0]} on the request itself.", f"chat_template_kwargs.{taken[0]}")
        asked = {"enable_thinking": conversation.thinking, "reasoning_effort": conversation.effort}
        switches: Json = {}
        for source in (self._defaults, asked, given):
            layer = {name: value for name, value in source.items() if value is not None}
            if layer.get("reasoning_effort") == "none":
                del layer["reasoning_effort"]
                layer.setdefault("enable_thinking", False)
            elif source is asked and "reasoning_effort" in layer and "enable_thinking" in switches:
                layer.setdefault("enable_thinking", True)
            switches |= layer
        if "enable_thinking" in switches:
            switches.setdefault("thinking", switches["enable_thinking"])  # DeepSeek's name for it
        if switches.get("reasoning_effort") in _EFFORTS and self._efforts:
            switches["reasoning_effort"] = self._nearest_effort(switches["reasoning_effort"])
        return switches

    def _nearest_effort(self, effort: str) -> str:
        """GLM-5.2 takes a level that it does not name for Max, so round up only to the next that it does."""
        enough = _EFFORTS[_EFFORTS.index(effort) :]
        return next((level for level in self._efforts if level in enough), self._efforts[-1])

    def _thinking(self, text: str, prefill: str) -> Thinking.ValueType:
        """Read from the rendered prompt, since a template may ignore the switches."""
        if not self._reasons:
            return THINKING_UNSPECIFIED
        text, prefill = text.rstrip(), prefill.strip()
        opened = text.removesuffix(prefill).rstrip().endswith("<think>") or prefill.startswith("<think>")
        if opened and "</think>" not in prefill:
            return THINKING_OPEN
        return THINKING_UNSPECIFIED if prefill or text.endswith("</think>") else THINKING_OPTIONAL


def _find_sources(checkpoint: Checkpoint, chosen: str | None) -> dict[str, str]:
    """By name. As in transformers, template files replace whatever the tokenizer's config has."""
    if chosen:
        is_text = "{{" in chosen or "{%" in chosen
        return {"default": chosen if is_text else _read_source(Path(chosen).expanduser())}
    paths = {
        "default": checkpoint.folder / "chat_template.jinja",
        "tool_use": checkpoint.folder / TOOL_TEMPLATE,
    }
    if found := {name: _read_source(path) for name, path in paths.items() if path.exists()}:
        return found
    stated: Any = checkpoint.tokenizer_config.get("chat_template") or {}
    if isinstance(stated, list) and all(isinstance(named, dict) for named in stated):
        stated = {str(named.get("name")): named.get("template") for named in stated}
    sources = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(source, str) for source in sources.values()):
        raise StartupError("chat_template in tokenizer_config.json is neither a text nor named templates.")
    return sources


def _read_source(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")  # a byte order mark would begin every prompt
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read the chat template {path}: {error}.") from None


def _entries(message: Message) -> Iterator[Json]:
    entry: Json = {"role": message.role, "content": message.content}
    if message.name:
        entry["name"] = message.name
    if message.reasoning is not None:
        entry["reasoning_content"] = entry["reasoning"] = message.reasoning
    if message.calls:
        entry["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.call_id:
        entry["tool_call_id"] = message.call_id
    if message.content or not message.revealed_tools:
        yield entry
    if message.revealed_tools:
        yield entry | {"content": [{"type": "tool_reference", "name": n} for n in message.revealed_tools]}


def _without_references(message: Message) -> Message:
    if not message.revealed_tools:
        return message
    lines = filter(None, [message.content, *message.revealed_tools])
    return replace(message, content="\n".join(lines), revealed_tools=())


def _cut_at(end_mark: str, text: str) -> str:
    kept, found, rest = text.rpartition(end_mark.strip())
    if not found:
        raise ApiError("The chat template does not render the final message.", "continue_final_message")
    return kept if rest.startswith(" ") else kept.rstrip()
