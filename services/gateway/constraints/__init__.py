"""Turns what a request demands of its output into one llguidance grammar."""

from fourstroke.gateway.constraints.errors import ConstraintError
from fourstroke.gateway.constraints.turn import Tool, ToolChoice, build_grammar

__all__ = ["ConstraintError", "Tool", "ToolChoice", "build_grammar"]
