"""A checkpoint's chat template: what it can express, and a conversation in the form that it expects."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jinja2 import TemplateSyntaxError

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.formats import BY_PARSER_NAME, FORMATS, HERMES
from fourstroke.common.formats.base import to_json
from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.inputs.prompts.parts import find_part_separator
from fourstroke.gateway.inputs.prompts.samples import ANSWER, ASKED, CALLING, RESULT, THOUGHT, TOOL, VALUE
from fourstroke.gateway.inputs.prompts.sandbox import Sandbox
from fourstroke.gateway.inputs.prompts.sources import find_sources
from fourstroke.gateway.inputs.prompts.switches import ThinkingSwitches
from fourstroke.gateway.inputs.prompts.tool_text import ToolSupport, spell_out_tools
from fourstroke.gateway.inputs.prompts.vocabulary import PromptVocabulary, Segment
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.protocol.jsontext import Json, count_characters
from fourstroke.gateway.protocol.request import Conversation, FunctionCall, Message, TextTooLong
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL, THINKING_UNSPECIFIED, Thinking

MOST_SYSTEM_COPYING = 1 << 34  # DeepSeek's templates copy all earlier system messages to add one
MOST_TOOL_LOOKUPS = 1 << 20  # a template goes through all tools for each reference to one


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
        self._vocabulary = vocabulary
        self._reasons = "think>" in source or settings.reasoning_parser is not None
        own = next((each for each in FORMATS if each.is_written_by(source)), None)
        self.tool_format = BY_PARSER_NAME.get(settings.tool_call_parser or "") or own or HERMES
        self.knows_tools = own is not None and own.opener == self.tool_format.opener
        self._reveals_tools = self.knows_tools and "tool_reference" in source
        self._switches = ThinkingSwitches(settings.default_chat_template_kwargs or {}, self._sandbox.literals)
        self._support = ToolSupport()

        # The rest is found by trying, since a template is a program.
        if self.knows_tools:
            self._find_tool_support()
        on, off = (self.try_render(Conversation(ASKED, thinking=flag)) for flag in (True, False))
        self._switches = replace(self._switches, can_stop=on != off)
        padded = Message("assistant", ANSWER, f"\n\n{THOUGHT}\n\n")
        kept = self.try_render(Conversation([*ASKED, padded], thinking=True, add_generation_prompt=False))
        self.trims_reasoning = f"\n\n{THOUGHT}\n\n" not in kept

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        vocabulary: PromptVocabulary,
        settings: GatewaySettings,
        name: str = "default",
    ) -> "ChatTemplate | None":
        source = find_sources(checkpoint, settings.chat_template).get(name)
        named_tokens = checkpoint.tokenizer_files.named_tokens
        return None if source is None else cls(source, vocabulary, named_tokens, settings)

    def render(self, conversation: Conversation) -> Rendering:
        messages, tools = list(conversation.messages), conversation.tools
        _check_size(messages, tools, self._reveals_tools)
        if not self._reveals_tools:
            messages = [_without_references(message) for message in messages]
        messages = spell_out_tools(messages, tools, self._support, self.tool_format, self._sandbox.vouch)
        prefill = messages[-1].content if conversation.continue_final_message else None
        # The trailing space shows whether the template trims the message.
        end_mark = f"#{secrets.randbits(96)}# "
        if prefill is not None:
            messages[-1] = replace(messages[-1], content=prefill + end_mark)

        variables = {"documents": None} | self._switches.variables(conversation)
        variables |= {
            "messages": [entry for message in messages for entry in _entries(message, self._support)],
            "tools": [{"type": "function", "function": tool} for tool in tools if self._support.tools]
            or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            text = self._sandbox.render(variables)
        except TextTooLong:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise ApiError(f"The chat template cannot render these messages: {error}", "messages") from None
        if prefill is not None:
            text = _cut_at(end_mark, text)
        return Rendering(self._sandbox.split(text), self._thinking(text, prefill or ""))

    def try_render(self, conversation: Conversation) -> str:
        """A sample conversation as text; "" if the template has no such conversations."""
        try:
            segments = self.render(conversation).segments
        except ApiError:
            return ""
        return "".join(self._vocabulary.name(each) if isinstance(each, int) else each for each in segments)

    def _find_tool_support(self) -> None:
        sample = Conversation([*CALLING, RESULT], [TOOL])
        lists_tools = "tools" in self._sandbox.variables
        for form in ("objects", "texts", None):
            self._support = ToolSupport(lists_tools, form, results=True)
            text = self.try_render(sample)
            # A template that expects a text prints an object as Python does, or fails.
            if VALUE in text and f"'{VALUE}'" not in text:
                break
        self._support = replace(self._support, results=RESULT.content in text)

    def _thinking(self, text: str, prefill: str) -> Thinking.ValueType:
        """Read from the rendered prompt, since a template may ignore the switches."""
        if not self._reasons:
            return THINKING_UNSPECIFIED
        text, prefill = text.rstrip(), prefill.strip()
        opened = text.removesuffix(prefill).rstrip().endswith("<think>") or prefill.startswith("<think>")
        if opened and "</think>" not in prefill:
            return THINKING_OPEN
        return THINKING_UNSPECIFIED if prefill or text.endswith("</think>") else THINKING_OPTIONAL


def _check_size(messages: Sequence[Message], tools: Sequence[Json], reveals_tools: bool) -> None:
    """Before anything is copied. A deferred tool that nothing reveals takes no room."""
    shown = [tool for tool in tools if not (reveals_tools and tool.get("defer_loading"))]
    arguments = [call.arguments for message in messages for call in message.calls]
    if count_characters([shown, arguments, [message.content for message in messages]]) > MOST_CHARACTERS:
        raise TextTooLong("messages")
    system = [len(message.content) for message in messages if message.role == "system"]
    if len(system) * sum(system) > MOST_SYSTEM_COPYING:
        product = f"{len(system)} system messages times their {sum(system)} characters"
        raise ApiError(f"{product} is over {MOST_SYSTEM_COPYING}.", "messages")
    references = sum(len(message.revealed_tools) for message in messages)
    if reveals_tools and references * len(tools) > MOST_TOOL_LOOKUPS:
        problem = f"{references} tool references times {len(tools)} tools is over {MOST_TOOL_LOOKUPS}."
        raise ApiError(problem, "tools")


def _entries(message: Message, support: ToolSupport) -> Iterator[Json]:
    entry: Json = {"role": message.role, "content": message.content}
    if message.name:
        entry["name"] = message.name
    if message.reasoning is not None:
        entry["reasoning_content"] = entry["reasoning"] = message.reasoning
    if message.calls:
        entry["tool_calls"] = [_call_entry(call, support) for call in message.calls]
    if message.call_id:
        entry["tool_call_id"] = message.call_id
    if message.content or not message.revealed_tools:
        yield entry
    if message.revealed_tools:
        yield entry | {"content": [{"type": "tool_reference", "name": n} for n in message.revealed_tools]}


def _call_entry(call: FunctionCall, support: ToolSupport) -> Json:
    arguments = to_json(call.arguments) if support.calls == "texts" else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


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
