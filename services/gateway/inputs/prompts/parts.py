"""What a chat template puts between the text parts of one message."""

import re
from collections.abc import Callable

from fourstroke.gateway.protocol.jsontext import Json


def find_part_separator(render: Callable[[Json], str]) -> str:
    """A template that takes only strings gets a new line, as in vLLM, so that 12 and 34 stay two numbers."""
    parts = [{"type": "text", "text": text} for text in ("FirstPart", "SecondPart")]
    try:
        text = render({"messages": [{"role": "user", "content": parts}], "add_generation_prompt": True})
    except Exception:  # a template is a program, and can raise anything
        return "\n"
    between = re.search(r"FirstPart(\s*)SecondPart", text)
    return between[1] if between else "\n"
