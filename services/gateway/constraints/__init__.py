"""Turns what a request demands of its output into one llguidance grammar."""

from fourstroke.gateway.constraints.calls import Tool
from fourstroke.gateway.constraints.errors import ConstraintError
from fourstroke.gateway.constraints.turn import ToolChoice, build_grammar

__all__ = ["ConstraintError", "Tool", "ToolChoice", "build_grammar"]
