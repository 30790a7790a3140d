"""A few seeded inputs for each target. FUZZ_SECONDS runs each for that long, from FUZZ_SEED."""

import os

import pytest

from tests.fuzz.runner import fuzz
from tests.fuzz.targets import make_target

SECONDS, SEED = float(os.environ.get("FUZZ_SECONDS", 0)), os.environ.get("FUZZ_SEED", "0")
# How many inputs, and outcomes that show that some of them got all the way.
TARGETS = {
    "outputs": (300, {"written", "calls", "text"}),
    "completions": (200, {"served", "grammar", "refused"}),
    "messages": (200, {"served", "grammar", "refused"}),
    "responses": (200, {"served", "grammar", "refused"}),
    "schemas": (150, {"walked", "damaged", "refused"}),
}


@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("name", TARGETS)
def test_fuzzing_finds_nothing(name, tmp_path):
    inputs, outcomes = TARGETS[name]
    findings = fuzz(make_target(name, tmp_path), SEED, inputs, SECONDS)
    print(findings)
    assert not findings.failures
    assert outcomes <= findings.outcomes.keys()
