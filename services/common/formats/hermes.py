"""Hermes's and Qwen's tool calls: <tool_call>{"name": NAME, "arguments": {K: V}}</tool_call>."""

import re

from fourstroke.common.formats.base import CallSink, ToolFormat
from fourstroke.common.markup import CALL_CLOSE, CALL_OPEN
from fourstroke.common.scanning.json_objects import JsonReader
from fourstroke.common.scanning.scanner import Read, Scanner

_AFTER_ARGUMENTS = re.compile(r"[\s,}]+")


class HermesFormat(ToolFormat):
    number = 2
    parser_names = ("hermes",)

    opener = CALL_OPEN
    before_name = '\n{"name": "'
    after_name = '", "arguments": '
    after_arguments = "}\n" + CALL_CLOSE

    openers = (CALL_OPEN,)
    tags = (CALL_OPEN, CALL_CLOSE)

    def is_written_by(self, template: str) -> bool:
        return CALL_OPEN in template

    def read_call(self, scanner: Scanner, opener: str, call: CallSink) -> Read[str]:
        reader = JsonReader(scanner, CALL_CLOSE)
        name, early_members = yield from reader.read_head()
        if not name:
            return ""
        call.open_call(name)
        stray = ""
        if early_members:
            call.write_arguments(early_members)
        elif (yield from reader.take_arguments_key()):
            stray = yield from reader.copy_arguments(call.write_arguments)
        yield from scanner.take_run(_AFTER_ARGUMENTS)
        stray += yield from scanner.take_until(CALL_CLOSE, CALL_OPEN)
        yield from scanner.take(CALL_CLOSE)
        return stray
