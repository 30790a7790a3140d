"""Builds grammars in child processes. llguidance is native code, and a schema may crash it or never end."""

import contextlib
import logging
import pickle
import resource
import signal
import subprocess
import sys
from typing import Any

import psutil

from fourstroke.common.formats import BY_NUMBER
from fourstroke.common.formats.base import ToolFormat
from fourstroke.gateway.inputs.constraints.errors import ConstraintError
from fourstroke.gateway.inputs.constraints.turn import build_grammar

log = logging.getLogger(__name__)

MOST_BYTES = 400 << 20
MOST_CPU_SECONDS = 60  # far past what the budget of steps allows, so that no busy machine refuses a grammar
_KEPT_BYTES = 150 << 20  # a child that has grown past this is not used again


class GrammarCompilers:
    """Each child builds one grammar at a time, so its death has one cause. It ends when its pipe does."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def build(self, param: str, tool_format: ToolFormat, **arguments: Any) -> str:
        """As `build_grammar`, from any thread. `param` is blamed for a crash."""
        child = self._take()
        assert child.stdin and child.stdout
        try:
            pickle.dump((tool_format.number, arguments), child.stdin)
            child.stdin.flush()
            outcome, resident_bytes = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            log.warning("A grammar's compiler ended with status %d", _end(child))
            limits = f"{MOST_BYTES >> 20} MiB and {MOST_CPU_SECONDS} seconds"
            raise ConstraintError(
                f"{param} cannot be compiled within {limits}; simplify it.", param
            ) from None
        if resident_bytes > _KEPT_BYTES:
            _end(child)
        else:
            self._idle.append(child)
        if isinstance(outcome, str):
            return outcome
        raise ConstraintError(*outcome)

    def _take(self) -> "subprocess.Popen[bytes]":
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end(child)
            return child
        # A panic would print part of the client's schema.
        pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _end(child: "subprocess.Popen[bytes]") -> int:
    with contextlib.suppress(OSError), child:
        child.kill()
    return child.returncode


def _serve() -> None:
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + MOST_BYTES,) * 2)
    while True:
        number, arguments = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        outcome: str | tuple[str, str]
        try:
            outcome = build_grammar(tool_format=BY_NUMBER[number], **arguments)
        except ConstraintError as error:
            outcome = error.message, error.param
        pickle.dump((outcome, process.memory_info().rss), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
