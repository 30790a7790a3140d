"""Turns what a request demands of its output into one llguidance grammar."""

from fourstroke.gateway.inputs.constraints.answers import has_exact_answer
from fourstroke.gateway.inputs.constraints.calls import Tool
from fourstroke.gateway.inputs.constraints.errors import ConstraintError
from fourstroke.gateway.inputs.constraints.turn import build_grammar

__all__ = ["ConstraintError", "Tool", "build_grammar", "has_exact_answer"]
