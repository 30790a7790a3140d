"""The ways in which models write tool calls. A format is one file here, and one entry in FORMATS."""

from fourstroke.common.formats.base import ToolFormat
from fourstroke.common.formats.deepseek_v3 import DeepSeekV3Format
from fourstroke.common.formats.deepseek_v31 import DeepSeekV31Format
from fourstroke.common.formats.deepseek_v32 import DeepSeekV32Format
from fourstroke.common.formats.glm import GlmFormat
from fourstroke.common.formats.hermes import HermesFormat
from fourstroke.common.formats.llama import LlamaFormat
from fourstroke.common.markup import THINK_CLOSE, THINK_OPEN

GLM, HERMES = GlmFormat(), HermesFormat()
# A template's format is the first that recognises it.
FORMATS = (GLM, HERMES, DeepSeekV32Format(), DeepSeekV3Format(), DeepSeekV31Format(), LlamaFormat())
BY_NUMBER = {each.number: each for each in FORMATS}
BY_PARSER_NAME = {name: each for each in FORMATS for name in each.parser_names}
# Text to grammars and the parser, even where a tokenizer calls them special.
TAGS = frozenset({THINK_OPEN, THINK_CLOSE}.union(*(each.tags for each in FORMATS)))


def formats_by_opener(own: ToolFormat) -> dict[str, ToolFormat]:
    """The tags that may open a call. Many clients' prompts teach Hermes's format, so any model may use it."""
    return {tag: each for each in (HERMES, own) for tag in each.openers}
