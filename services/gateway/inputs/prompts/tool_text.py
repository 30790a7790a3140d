"""Tools as plain messages, for a template that knows nothing of them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from fourstroke.gateway.protocol.jsontext import Json
from fourstroke.gateway.protocol.request import FunctionCall, Message
from fourstroke.v1.detok_pb2 import CALL_FORMAT_TAGS, CallFormat

_EXAMPLE = FunctionCall("", "TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})


def spell_out_tools(
    messages: Sequence[Message], tools: Sequence[Json], call_format: CallFormat.ValueType
) -> list[Message]:
    plain: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            plain.append(Message("user", "\n".join(results)))
            continue
        for message in run:
            lines = [message.content, *(_write_call(call, call_format) for call in message.calls)]
            plain.append(replace(message, content="\n".join(filter(None, lines)), calls=[], call_id=""))
    if tools:
        listed = _list_tools(tools, call_format)
        if plain[0].role == "system":
            plain[0].content += f"\n\n{listed}"
        else:
            plain.insert(0, Message("system", listed))
    return plain


def _list_tools(tools: Sequence[Json], call_format: CallFormat.ValueType) -> str:
    shown = ("name", "description", "parameters")
    lines = "\n".join(_json({key: tool[key] for key in shown if key in tool}) for tool in tools)
    return (
        f"You can use these tools:\n<tools>\n{lines}\n</tools>\n\n"
        f"To call one, write:\n{_write_call(_EXAMPLE, call_format)}"
    )


def _write_call(call: FunctionCall, call_format: CallFormat.ValueType) -> str:
    if call_format != CALL_FORMAT_TAGS:
        return f"<tool_call>\n{_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"
    arguments = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{value if isinstance(value, str) else _json(value)}</arg_value>"
        for key, value in call.arguments.items()
    )
    return f"<tool_call>{call.name}{arguments}</tool_call>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
