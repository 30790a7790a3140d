"""DeepSeek-V3.2's tool calls, in DSML tags, and its prompt, which is published only as a Python program."""

from collections.abc import Sequence

from fourstroke.common.formats.base import ArgumentTags, CallSink, Fields, ToolFormat, Vouch, to_json
from fourstroke.common.markup import TOOL_NAME
from fourstroke.common.scanning.scanner import SPACE, Read, Scanner
from fourstroke.common.scanning.values import ValueWriter, quote
from fourstroke.common.schema_types import ANY_TYPE, ArgumentTypes, read_types

_DSML = "｜DSML｜"
_CALLS_OPEN, _CALLS_CLOSE = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"
_INVOKE_OPEN, _INVOKE_CLOSE = f"<{_DSML}invoke", f"</{_DSML}invoke>"
_PARAMETER_OPEN, _PARAMETER_CLOSE = f"<{_DSML}parameter", f"</{_DSML}parameter>"
_AFTER_VALUE = (_PARAMETER_OPEN, _INVOKE_CLOSE, _INVOKE_OPEN, _CALLS_CLOSE)
_STRING = frozenset({"string"})

# These are the words that the model was trained on.
_RULES = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{_CALLS_OPEN}" block like the following as part of your reply to \
the user:
{_CALLS_OPEN}
{_INVOKE_OPEN} name="$FUNCTION_NAME">
{_PARAMETER_OPEN} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{_PARAMETER_CLOSE}
...
{_INVOKE_CLOSE}
{_INVOKE_OPEN} name="$FUNCTION_NAME2">
...
{_INVOKE_CLOSE}
{_CALLS_CLOSE}

String and scalar parameters should be specified as is without any escaping or quotes, while lists and \
objects should use JSON format. The "string" attribute should be set to "true" for string type parameters \
and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a \
thinking block. Here is an example:

{_CALLS_OPEN}
...
{_CALLS_CLOSE}

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
"""

# Tools and calls reach it as text. Only the turns after the last question keep their reasoning.
_TEMPLATE = r"""
{%- set questions = messages | selectattr('role', 'eq', 'user') | list -%}
{%- set ns = namespace(role='', questions_left=questions | length) -%}
{%- macro open_answer() -%}
  {{- '\n\n' if ns.role == 'tool' else '<｜Assistant｜>' -}}
  {{- '<think>' if thinking and not ns.questions_left else '</think>' -}}
{%- endmacro -%}
<｜begin▁of▁sentence｜>
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {{- open_answer() -}}
    {%- if thinking and not ns.questions_left -%}{{ message.reasoning_content }}</think>{%- endif -%}
    {{- message.content -}}<｜end▁of▁sentence｜>
  {%- elif message.role == 'tool' -%}
    {{- '\n\n<function_results>' if ns.role != 'tool' -}}
    {{- '\n<result>' + message.content + '</result>' -}}
    {{- '\n</function_results>' if loop.last or loop.nextitem.role != 'tool' -}}
  {%- else -%}
    {#- A question that got no answer is still closed as if one followed. -#}
    {{- open_answer() if ns.role in ('user', 'tool') and message.role == 'user' -}}
    {%- if message.role == 'user' -%}
      {%- set ns.questions_left = ns.questions_left - 1 -%}<｜User｜>
    {%- endif -%}
    {{- '\n\n' if message.role == 'system' and ns.role not in ('', 'assistant') -}}
    {{- message.content -}}
  {%- endif -%}
  {%- set ns.role = message.role -%}
{%- endfor -%}
{{- open_answer() if add_generation_prompt -}}
"""


class DeepSeekV32Format(ToolFormat):
    number = 5
    parser_names = ("deepseek_v32",)

    opener = _CALLS_OPEN
    before_name = f'\n{_INVOKE_OPEN} name="'
    after_name = '">\n'
    argument_tags = ArgumentTags(
        before_key=f'{_PARAMETER_OPEN} name="',
        before_string='" string="true">',
        before_json='" string="false">',
        after_value=_PARAMETER_CLOSE,
        between="\n",
        not_in_keys=('"',),
    )
    after_arguments = f"\n{_INVOKE_CLOSE}"
    closer = f"\n{_CALLS_CLOSE}"
    between_calls = ""

    openers = (_CALLS_OPEN, _INVOKE_OPEN)
    trailers = (_CALLS_CLOSE,)
    tags = (_DSML,)

    model_types = ("deepseek_v32",)
    template = _TEMPLATE

    def is_written_by(self, template: str) -> bool:
        return _DSML in template or template == _TEMPLATE

    def list_tools(self, system: str, tools: Sequence[Fields], vouch: Vouch) -> str:
        lines = "\n".join(map(to_json, tools))
        return f"{system}\n\n{vouch(_RULES)}<functions>\n{lines}\n</functions>\n"

    def text_before_calls(self, text: str) -> str:
        return f"{text}\n\n"

    def read_call(self, scanner: Scanner, opener: str, call: CallSink) -> Read[str]:
        yield from scanner.take_run(SPACE)
        if opener == _CALLS_OPEN and not (yield from scanner.take(_INVOKE_OPEN)):
            return ""
        name = yield from _take_attribute(scanner, "name")
        end = TOOL_NAME.fullmatch(name) and (yield from scanner.take(">", "/>"))
        if not end:
            return ""
        call.open_call(name)
        if end == "/>":
            return ""
        return (yield from _read_arguments(scanner, read_types(call.schemas.get(name)), call))


def _read_arguments(scanner: Scanner, types: ArgumentTypes, call: CallSink) -> Read[str]:
    separator, strays = "", []
    while True:
        strays.append((yield from scanner.take_until(*_AFTER_VALUE)).strip())
        if (yield from scanner.take(_PARAMETER_OPEN, _INVOKE_CLOSE)) != _PARAMETER_OPEN:
            return "".join(strays)
        key = yield from _take_attribute(scanner, "name")
        is_string = yield from _take_attribute(scanner, "string")
        if not key and scanner.exhausted:
            continue
        yield from scanner.take(">")
        call.write_arguments(f"{separator}{quote(key)}: ")
        separator = ", "
        # The model's word counts, except that it cannot make a number of what only a string may be.
        allowed = _STRING if is_string == "true" else types.of(key)
        value = ValueWriter(
            ANY_TYPE if is_string == "false" and allowed != _STRING else allowed, call.write_arguments
        )
        yield from value.read(scanner, _PARAMETER_CLOSE, *_AFTER_VALUE)
        value.close()


def _take_attribute(scanner: Scanner, name: str) -> Read[str]:
    yield from scanner.take_run(SPACE)
    if not (yield from scanner.take(f'{name}="')):
        return ""
    value = yield from scanner.take_until('"')
    yield from scanner.take('"')
    yield from scanner.take_run(SPACE)
    return value
