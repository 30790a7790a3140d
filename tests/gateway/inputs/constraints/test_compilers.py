"""Grammars that are built in child processes."""

import os
import signal
import threading

import psutil
import pytest

from fourstroke.common.formats import FORMATS, GLM
from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar
from fourstroke.gateway.inputs.constraints.compilers import GrammarCompilers
from tests.support.server import eventually

FORCED = {"tools": [Tool("f", {"properties": {"a": {"type": "integer"}}}, True)], "tool_choice": "required"}


@pytest.fixture
def compilers():
    before = set(psutil.Process().children())
    compilers = GrammarCompilers()
    compilers.build("tools", GLM, **FORCED)
    [child] = set(psutil.Process().children()) - before
    return compilers, child


def test_a_child_gives_the_same_grammars_and_errors_and_ends_with_its_pipe(compilers):
    compilers, child = compilers
    for each in FORMATS:
        assert compilers.build("tools", each, **FORCED) == build_grammar(tool_format=each, **FORCED)
    with pytest.raises(ConstraintError, match="no tools are offered") as refusal:
        compilers.build("tools", GLM, tool_choice="required")
    assert refusal.value.param == "tool_choice"
    [kept] = compilers._idle
    kept.stdin.close()
    assert kept.pid == child.pid and kept.wait(60) is not None


def test_a_crash_fails_only_the_grammar_in_hand(compilers):
    compilers, child = compilers
    child.suspend()
    threading.Timer(0.2, os.kill, (child.pid, signal.SIGKILL)).start()
    with pytest.raises(ConstraintError, match="tools cannot be compiled within"):
        compilers.build("tools", GLM, **FORCED)
    assert compilers.build("tools", GLM, **FORCED) == build_grammar(**FORCED)


def test_the_death_of_an_idle_child_fails_nothing(compilers):
    compilers, child = compilers
    child.kill()
    eventually(lambda: child.status() == psutil.STATUS_ZOMBIE and child.num_threads() <= 1)
    assert compilers.build("tools", GLM, **FORCED) == build_grammar(**FORCED)
