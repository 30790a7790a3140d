"""The markup that several models share, on which prompts, grammars and the parser must agree."""

import re

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
TOOL_NAME = re.compile(r"[\w.-]+")

# Of a prompt: sixteen for each token of the longest context. Each may take four bytes, in several copies.
MOST_CHARACTERS = 1 << 24
