"""The grammar of a whole turn: reasoning, then an answer or tool calls."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fourstroke.common.formats import GLM, formats_by_opener
from fourstroke.common.formats.base import ToolFormat
from fourstroke.common.markup import THINK_CLOSE, THINK_OPEN
from fourstroke.gateway.inputs.constraints.answers import read_answer
from fourstroke.gateway.inputs.constraints.budget import budgeted
from fourstroke.gateway.inputs.constraints.calls import Tool, write_call
from fourstroke.gateway.inputs.constraints.errors import ConstraintError, blame
from fourstroke.gateway.inputs.constraints.lark import (
    ANY_BYTES,
    GAP,
    Grammar,
    either,
    literal,
    markup,
    text_without,
)
from fourstroke.gateway.protocol.request import ToolChoice
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL, THINKING_UNSPECIFIED, Thinking


@budgeted()
def build_grammar(
    *,
    response_format: Mapping[str, Any] | None = None,
    structured_outputs: Mapping[str, Any] | None = None,
    tools: Sequence[Tool] = (),
    tool_choice: ToolChoice = "auto",
    named_tool: str | None = None,
    parallel_tool_calls: bool = True,
    tool_format: ToolFormat = GLM,
    thinking: Thinking.ValueType = THINKING_UNSPECIFIED,
) -> str:
    """The value of `Sampling.grammar`: empty if the output is free. Raises ConstraintError.

    `response_format` and `structured_outputs` are the chat request's objects, unchecked. `named_tool` forces
    one call of that tool, whatever `tool_choice` is. `tool_format` is the model's own, also under
    `tool_choice` none. A large schema takes a while to check, so call this off the event loop.
    """
    answer = read_answer(response_format, structured_outputs)
    callable_tools = _choose_tools(tools, tool_choice, named_tool)
    forced = named_tool is not None or tool_choice == "required"
    grammar = Grammar()
    if not (answer or forced or any(tool.strict for tool in callable_tools)):
        # Without the tag, a model that is denied its tools answers in words instead of stray markup.
        return grammar.finish(_prose(grammar, tool_format)) if tools and not callable_tools else ""

    # JSON may stand apart from the reasoning. Any other answer is exactly the text that was asked for.
    gap = GAP if thinking != THINKING_UNSPECIFIED else ""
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
                either(write_call(grammar, each, tool_format, forced) for each in callable_tools)
            )
            several = parallel_tool_calls and named_tool is None and not tool_format.one_call_per_turn
            if tool_format.closer:
                call = grammar.rule(f"{call} {f'({GAP} {call})*' * several} {markup(tool_format.closer)}")
                several = False
            endings.append(
                _calls_alone(tool_format, call, gap, several)
                if forced or answer
                else _calls_in_text(grammar, tool_format, call, several)
            )
        openers = formats_by_opener(tool_format) if callable_tools else ()
        return grammar.finish(f"{_reasoning(grammar, thinking, openers)} {either(endings)}")


def _choose_tools(tools: Sequence[Tool], tool_choice: ToolChoice, named_tool: str | None) -> list[Tool]:
    by_name = {tool.name: tool for tool in tools}
    if named_tool is not None:
        if named_tool not in by_name:
            raise ConstraintError(f"tool_choice names {named_tool!r}, which is not in tools.", "tool_choice")
        return [by_name[named_tool]]
    if tool_choice == "required" and not tools:
        raise ConstraintError("tool_choice demands a call, but no tools are offered.", "tool_choice")
    return [] if tool_choice == "none" else list(by_name.values())


def _reasoning(grammar: Grammar, thinking: Thinking.ValueType, call_openers: Iterable[str]) -> str:
    # detok would let a call end the reasoning, and that call would have escaped its grammar.
    text = text_without(THINK_CLOSE, *call_openers)
    if thinking == THINKING_OPEN:
        return grammar.terminal(f"{text} {literal(THINK_CLOSE)}")
    if thinking == THINKING_OPTIONAL:
        return grammar.terminal(f"{literal(THINK_OPEN)} {text} {literal(THINK_CLOSE)}") + "?"
    return ""


def _prose(grammar: Grammar, tool_format: ToolFormat) -> str:
    """Text in which detok finds no call."""
    text = text_without(*formats_by_opener(tool_format))
    return grammar.terminal(text if tool_format.opener else rf'{text} & ~(/\s*/ "{{" {ANY_BYTES})')


def _calls_alone(tool_format: ToolFormat, call: str, gap: str, several: bool) -> str:
    opened = f"{markup(tool_format.opener)} {call}"
    return f"{gap} {opened} ({GAP} {opened})*" if several else f"{gap} {opened}"


def _calls_in_text(grammar: Grammar, tool_format: ToolFormat, call: str, several: bool) -> str:
    text = _prose(grammar, tool_format)
    lead = grammar.terminal(f"{text} {literal(tool_format.opener)}") if tool_format.opener else ""
    return f"({lead} {call})* {text}?" if several else f"({lead} {call} | {text})?"
