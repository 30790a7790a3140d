"""White space and stray tags round reasoning and calls. Expected values are model-labelled."""

import pytest

from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL
from tests.detok.helpers import parse, with_tools

CALL = "<tool_call>f</tool_call>"


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>\nA\n\nB\n</think>\n\nC\n\nD\n", "A\n\nB", "C\n\nD\n"),
        ("<think>\n\n</think>\n\n", "", ""),
        ("<think>A</think> \n\n    indented", "A", "    indented"),
        (f"<think>A\n</think>\n\n{CALL}\n{CALL}\n", "A", ""),
        (f"<think>A</think>B\n{CALL}", "A", "B"),
        (f"<think>A</think>B\n{CALL}\n{CALL}\nC", "A", "B\n\nC"),
        (f"<think>A\n{CALL}\n</think>\n\nB</think>", "A", "B</think>"),
        (f"<think>A{CALL}{CALL}</think>", "A", ""),
        (f"<think>A</think>{CALL}</think>", "A", "</think>"),
        ("<think>A\n", "A\n", ""),
    ],
)
@pytest.mark.parametrize("thinking", [THINKING_OPEN, THINKING_OPTIONAL])
def test_margins_are_markup(thinking, text, reasoning, content):
    message = parse(text, with_tools(thinking=thinking, trim_reasoning=True, trim_content=True))
    assert (message.reasoning, message.content) == (reasoning, content)


def test_margins_stay_where_they_are_data():
    message = parse("\nA\n</think>\n\nB\n", with_tools(thinking=THINKING_OPEN))
    assert (message.reasoning, message.content) == ("\nA\n", "\n\nB\n")
    assert parse("\n\nB\n", with_tools(trim_content=True)).content == "\n\nB\n"


def test_blank_lines_after_the_reasoning_match_no_stop_string():
    decoding = with_tools(thinking=THINKING_OPEN, trim_content=True, stop=["\n\n"])
    assert parse("A</think>\n\nB\n\nC", decoding).content == "B"
