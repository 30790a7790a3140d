"""A class's name leads to one definition, so that a search for it is never ambiguous."""

import ast
from collections import defaultdict
from pathlib import Path

SERVICES = Path(__file__).parents[1] / "services"
GENERATED = SERVICES / "v1"


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in sorted(SERVICES.rglob("*.py")):
        if not path.is_relative_to(GENERATED):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    places[node.name].append(f"{path.relative_to(SERVICES)}:{node.lineno}")
    assert places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
