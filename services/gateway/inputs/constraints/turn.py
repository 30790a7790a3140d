"""The grammar of a whole turn: reasoning, then an answer or tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from fourstroke.common.markup import CALL_OPEN, THINK_CLOSE, THINK_OPEN
from fourstroke.gateway.inputs.constraints.answers import read_answer
from fourstroke.gateway.inputs.constraints.calls import Tool, write_call
from fourstroke.gateway.inputs.constraints.errors import ConstraintError, blame
from fourstroke.gateway.inputs.constraints.lark import Grammar, either, literal, text_without
from fourstroke.gateway.protocol.request import ToolChoice
from fourstroke.v1.detok_pb2 import (
    CALL_FORMAT_TAGS,
    THINKING_OPEN,
    THINKING_OPTIONAL,
    THINKING_UNSPECIFIED,
    CallFormat,
    Thinking,
)

_GAP = r"/\n{1,2}/?"  # what Qwen writes after </think> and between calls


def build_grammar(
    *,
    response_format: Mapping[str, Any] | None = None,
    structured_outputs: Mapping[str, Any] | None = None,
    tools: Sequence[Tool] = (),
    tool_choice: ToolChoice = "auto",
    named_tool: str | None = None,
    parallel_tool_calls: bool = True,
    call_format: CallFormat.ValueType = CALL_FORMAT_TAGS,
    thinking: Thinking.ValueType = THINKING_UNSPECIFIED,
) -> str:
    """The value of `Sampling.grammar`: empty if the output is free. Raises ConstraintError.

    `response_format` and `structured_outputs` are the chat request's objects, unchecked. `named_tool` forces
    one call of that tool, whatever `tool_choice` is. `call_format` is the model's own, also under
    `tool_choice` none. A large schema takes a while to check, so call this off the event loop.
    """
    answer = read_answer(response_format, structured_outputs)
    callable_tools = _choose_tools(tools, tool_choice, named_tool)
    forced = named_tool is not None or tool_choice == "required"
    grammar = Grammar()
    if not (answer or forced or any(tool.strict for tool in callable_tools)):
        # Without the tag, a model that is denied its tools answers in words instead of stray markup.
        return (
            grammar.finish(grammar.terminal(text_without(CALL_OPEN))) if tools and not callable_tools else ""
        )

    # JSON may stand apart from the reasoning. Any other answer is exactly the text that was asked for.
    gap = _GAP if thinking != THINKING_UNSPECIFIED else ""
    endings = []
    if answer:
        with blame(answer.param):
            trial = Grammar()
            trial.finish(answer.write(trial))
        if not forced:
            endings.append(f"{gap if answer.kind == 'json' else ''} {answer.write(grammar)}")
    with blame("tools" if callable_tools or not answer else answer.param):
        if callable_tools:
            call = grammar.rule(
                either(write_call(grammar, each, call_format, forced) for each in callable_tools)
            )
            several = parallel_tool_calls and named_tool is None
            endings.append(
                _calls_alone(call, gap, several)
                if forced or answer
                else _calls_in_text(grammar, call, several)
            )
        return grammar.finish(f"{_reasoning(grammar, thinking, bool(callable_tools))} {either(endings)}")


def _choose_tools(tools: Sequence[Tool], tool_choice: ToolChoice, named_tool: str | None) -> list[Tool]:
    by_name = {tool.name: tool for tool in tools}
    if named_tool is not None:
        if named_tool not in by_name:
            raise ConstraintError(f"tool_choice names {named_tool!r}, which is not in tools.", "tool_choice")
        return [by_name[named_tool]]
    if tool_choice == "required" and not tools:
        raise ConstraintError("tool_choice demands a call, but no tools are offered.", "tool_choice")
    return [] if tool_choice == "none" else list(by_name.values())


def _reasoning(grammar: Grammar, thinking: Thinking.ValueType, parses_calls: bool) -> str:
    # detok would let a call end the reasoning, and that call would have escaped its grammar.
    text = text_without(THINK_CLOSE, CALL_OPEN) if parses_calls else text_without(THINK_CLOSE)
    if thinking == THINKING_OPEN:
        return grammar.terminal(f"{text} {literal(THINK_CLOSE)}")
    if thinking == THINKING_OPTIONAL:
        return grammar.terminal(f"{literal(THINK_OPEN)} {text} {literal(THINK_CLOSE)}") + "?"
    return ""


def _calls_alone(call: str, gap: str, several: bool) -> str:
    first = f"{gap} {literal(CALL_OPEN)} {call}"
    return f"{first} ({_GAP} {literal(CALL_OPEN)} {call})*" if several else first


def _calls_in_text(grammar: Grammar, call: str, several: bool) -> str:
    text = grammar.terminal(text_without(CALL_OPEN))
    lead = grammar.terminal(f"{text} {literal(CALL_OPEN)}")
    return f"({lead} {call})* {text}?" if several else f"({lead} {call} | {text})?"
