"""DeepSeek-V3.1's and V3.2-Exp's tool calls: V3's tokens round a name and bare JSON."""

from collections.abc import Sequence

from fourstroke.common.formats.base import Fields, Vouch, to_json
from fourstroke.common.formats.deepseek_v3 import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    SEPARATOR,
    DeepSeekV3Format,
)

# The template shows no tools. These are the words that the model was trained on, from its model card.
_RULES = f"""IMPORTANT: ALWAYS adhere to this exact format for tool use:
{CALLS_BEGIN}{CALL_BEGIN}tool_call_name{SEPARATOR}tool_call_arguments{CALL_END}{{additional_tool_calls}}{CALLS_END}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces"""


class DeepSeekV31Format(DeepSeekV3Format):
    number = 4
    parser_names = ("deepseek_v31",)

    before_name = CALL_BEGIN
    after_name = SEPARATOR
    after_arguments = CALL_END
    between_calls = ""

    def is_written_by(self, template: str) -> bool:
        return CALL_BEGIN in template

    def list_tools(self, system: str, tools: Sequence[Fields], vouch: Vouch) -> str:
        listed = "".join(
            f"### {tool['name']}\nDescription: {tool.get('description', '')}\n\n"
            f"Parameters: {to_json(tool.get('parameters', {}), ensure_ascii=True)}\n\n"
            for tool in tools
        )
        return f"{system}\n\n## Tools\nYou have access to the following tools:\n\n{listed}{vouch(_RULES)}"
