"""DeepSeek-V3's and R1's tool calls: between tokens of their own, with the arguments in a JSON code fence."""

import re

from fourstroke.common.formats.base import CallSink, ToolFormat
from fourstroke.common.markup import TOOL_NAME
from fourstroke.common.scanning.json_objects import JsonReader
from fourstroke.common.scanning.scanner import SPACE, Read, Scanner

CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
_ENDS = (CALL_END, CALL_BEGIN, CALLS_END)
_AFTER_ARGUMENTS = re.compile(r"[\s`}]+")


class DeepSeekV3Format(ToolFormat):
    number = 3
    parser_names: tuple[str, ...] = ("deepseek_v3",)

    opener = CALLS_BEGIN
    before_name = f"{CALL_BEGIN}function{SEPARATOR}"
    after_name = "\n```json\n"
    after_arguments = f"\n```{CALL_END}"
    closer = CALLS_END

    openers = (CALLS_BEGIN, CALL_BEGIN)
    trailers = (CALLS_END,)
    tags = (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)

    def is_written_by(self, template: str) -> bool:
        return CALL_BEGIN in template and "```json" in template

    def text_before_calls(self, text: str) -> str:
        return text

    def read_call(self, scanner: Scanner, opener: str, call: CallSink) -> Read[str]:
        """Reads V3.1's calls too, which have the name before the separator and no fence."""
        yield from scanner.take_run(SPACE)
        if opener == CALLS_BEGIN and not (yield from scanner.take(CALL_BEGIN)):
            return ""
        name = yield from _take_name(scanner)
        if not name or not (yield from scanner.take(SEPARATOR)):
            return ""
        if name == "function":
            name = (yield from _take_name(scanner)) or name
        yield from scanner.take_run(SPACE)
        if not (yield from scanner.peek("```", "{", '"', CALL_END)):
            return ""
        call.open_call(name)
        if (yield from scanner.take("```")):
            yield from scanner.take("json")
            yield from scanner.take_run(SPACE)
        stray = yield from JsonReader(scanner, "```", *_ENDS).copy_arguments(call.write_arguments)
        yield from scanner.take_run(_AFTER_ARGUMENTS)
        stray += yield from scanner.take_until(*_ENDS)
        yield from scanner.take(CALL_END)
        return stray


def _take_name(scanner: Scanner) -> Read[str]:
    yield from scanner.take_run(SPACE)
    name = yield from scanner.take_run(TOOL_NAME)
    yield from scanner.take_run(SPACE)
    return name
