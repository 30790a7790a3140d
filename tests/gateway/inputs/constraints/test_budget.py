"""All the work on a request's grammar counts, and what users bring fits."""

import json

import pytest

from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, budget, build_grammar
from tests.support.hostile import HOSTILE


@pytest.mark.parametrize(
    "name",
    [
        "unique_lists_of_a_long_enum",
        "names_from_a_long_enum",
        "wide_classes",
        "wide_classes_of_either_case",
        "gbnf_of_many_rules",
    ],
)
def test_a_costly_answer_is_refused(name):
    with pytest.raises(ConstraintError, match=f"over {budget.MOST_STEPS} steps"):
        build_grammar(structured_outputs=json.loads(HOSTILE[name]().body)["structured_outputs"])


def test_the_trials_of_all_tools_add_up(monkeypatch):
    monkeypatch.setattr(budget, "MOST_STEPS", 10_000)
    tools = [Tool(f"f{number}", {"required": [" unwritable"]}) for number in range(100)]
    for _ in range(50):  # each request begins afresh
        assert build_grammar(tools=tools[:2], tool_choice="required")
    with pytest.raises(ConstraintError, match="over 10000 steps"):
        build_grammar(tools=tools, tool_choice="required")


def test_the_most_tools_fit(monkeypatch):
    """A sixteenth of them, in a sixteenth of the budget."""
    monkeypatch.setattr(budget, "MOST_STEPS", budget.MOST_STEPS // 16)
    properties = {
        "path": {"type": "string", "description": "Where."},
        "mode": {"enum": ["read", "write", "append"]},
        "limit": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    assert build_grammar(tools=[Tool(f"f{number}", schema, strict=True) for number in range(2048 // 16)])
