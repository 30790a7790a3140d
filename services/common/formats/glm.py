"""GLM's tool calls: <tool_call>NAME<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>."""

from fourstroke.common.formats.base import ArgumentTags, CallSink, ToolFormat
from fourstroke.common.markup import CALL_CLOSE, CALL_OPEN, TOOL_NAME
from fourstroke.common.scanning.scanner import SPACE, Read, Scanner
from fourstroke.common.scanning.values import ValueWriter, quote
from fourstroke.common.schema_types import ArgumentTypes, read_types

_KEY_OPEN, _KEY_CLOSE = "<arg_key>", "</arg_key>"
_VALUE_OPEN, _VALUE_CLOSE = "<arg_value>", "</arg_value>"
_KEY_ENDS = (_KEY_CLOSE, _VALUE_OPEN, CALL_CLOSE)


class GlmFormat(ToolFormat):
    number = 1
    parser_names = ("glm45", "glm47")

    opener = CALL_OPEN
    argument_tags = ArgumentTags(
        before_key=_KEY_OPEN,
        before_string=_KEY_CLOSE + _VALUE_OPEN,
        before_json=_KEY_CLOSE + _VALUE_OPEN,
        after_value=_VALUE_CLOSE,
        not_in_keys=_KEY_ENDS,
    )
    after_arguments = CALL_CLOSE

    openers = (CALL_OPEN,)
    tags = (CALL_OPEN, CALL_CLOSE, _KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN, _VALUE_CLOSE)

    def is_written_by(self, template: str) -> bool:
        return _KEY_OPEN in template

    def read_call(self, scanner: Scanner, opener: str, call: CallSink) -> Read[str]:
        yield from scanner.take_run(SPACE)
        if name := (yield from scanner.take_run(TOOL_NAME)):
            yield from scanner.take_run(SPACE)
            if (yield from scanner.peek(_KEY_OPEN, CALL_CLOSE)):
                call.open_call(name)
                yield from _read_arguments(scanner, read_types(call.schemas.get(name)), call)
        return ""


def _read_arguments(scanner: Scanner, types: ArgumentTypes, call: CallSink) -> Read[None]:
    separator = ""
    while (yield from scanner.take(_KEY_OPEN, CALL_CLOSE)) == _KEY_OPEN:
        key = (yield from scanner.take_until(*_KEY_ENDS)).strip()
        if not key and scanner.exhausted:
            break
        call.write_arguments(f"{separator}{quote(key)}: ")
        separator = ", "
        value = ValueWriter(types.of(key), call.write_arguments)
        yield from scanner.take(_KEY_CLOSE)
        yield from scanner.take_run(SPACE)
        # A key with no value gets an empty one, and a value may lack its opening tag.
        if not (yield from scanner.peek(_KEY_OPEN, CALL_CLOSE)):
            yield from scanner.take(_VALUE_OPEN)
            yield from value.read(scanner, _VALUE_CLOSE, _KEY_OPEN, CALL_CLOSE)
        value.close()
