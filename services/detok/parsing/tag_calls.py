"""GLM's tool calls: <tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>."""

import json
from collections.abc import Mapping

from fourstroke.common.markup import CALL_CLOSE, KEY_CLOSE, KEY_OPEN, TOOL_NAME, VALUE_CLOSE, VALUE_OPEN
from fourstroke.common.schema_types import ArgumentTypes
from fourstroke.detok.parsing.scanner import SPACE, Read, Scanner, Sink
from fourstroke.detok.parsing.values import ValueWriter, quote


class TagCalls:
    def __init__(self, scanner: Scanner, schemas: Mapping[str, str]) -> None:
        self._scanner = scanner
        self._schemas = schemas

    def read_name(self) -> Read[str]:
        scanner = self._scanner
        yield from scanner.take_run(SPACE)
        if not (name := (yield from scanner.take_run(TOOL_NAME))):
            return ""
        yield from scanner.take_run(SPACE)
        return name if (yield from scanner.peek(KEY_OPEN, CALL_CLOSE)) else ""

    def read_arguments(self, name: str, write: Sink) -> Read[str]:
        scanner = self._scanner
        types = ArgumentTypes(json.loads(self._schemas.get(name) or "{}"))
        separator = ""
        while (yield from scanner.take(KEY_OPEN, CALL_CLOSE)) == KEY_OPEN:
            key = (yield from scanner.take_until(KEY_CLOSE, VALUE_OPEN, CALL_CLOSE)).strip()
            if not key and scanner.exhausted:
                break
            write(f"{separator}{quote(key)}: ")
            separator = ", "
            value = ValueWriter(types.of(key), write)
            yield from scanner.take(KEY_CLOSE)
            yield from scanner.take_run(SPACE)
            # A key with no value gets an empty one, and a value may lack its opening tag.
            if not (yield from scanner.peek(KEY_OPEN, CALL_CLOSE)):
                yield from scanner.take(VALUE_OPEN)
                yield from self._read_value(value)
            value.close()
        return ""

    def _read_value(self, value: ValueWriter) -> Read[None]:
        scanner = self._scanner
        while (yield from scanner.pass_until(value.add, VALUE_CLOSE)):
            yield from scanner.take(VALUE_CLOSE)
            space = yield from scanner.take_run(SPACE)
            if (yield from scanner.peek(KEY_OPEN, CALL_CLOSE)) or scanner.exhausted:
                return
            value.add(VALUE_CLOSE + space)
