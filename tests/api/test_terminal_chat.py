"""`fourstroke chat` as a user runs it."""

import os
import pty
import re
import subprocess
import sys

from tests.api.models import REMARK, THOUGHT

COMMAND = [sys.executable, "-m", "fourstroke", "chat"]


def chat(*flags, text=""):
    return subprocess.run([*COMMAND, *flags], input=text, capture_output=True, text=True, check=False)


def test_each_line_is_a_turn_with_its_speed(agent):
    run = chat("--url", agent.url, "--max-tokens", "3", text="One\n\nTwo\n")
    assert (run.returncode, run.stdout) == (0, f"{THOUGHT}\n\n{REMARK}\n" * 2)
    assert len(re.findall(r"3 tokens, [\d.]+ tokens/s.*cut off by length", run.stderr)) == 2


def test_a_terminal_gets_the_reasoning_dimmed(agent):
    screen, terminal = pty.openpty()
    flags = ("--url", f"{agent.url}/v1", "--max-tokens", "3", "--quick", "Hi")
    try:
        subprocess.run([*COMMAND, *flags], stdout=terminal, env=os.environ | {"NO_COLOR": ""}, check=True)
        assert os.read(screen, 4096).decode().startswith(f"\x1b[2m{THOUGHT}\x1b[0m\r\n\r\n{REMARK}")
    finally:
        os.close(screen)
        os.close(terminal)


def test_a_refusal_is_one_line_and_a_key_lifts_it(guarded):
    flags = ("--url", guarded.url, "--max-tokens", "1", "--quick", "Hi")
    refused = chat(*flags)
    assert refused.returncode != 0
    assert ("API key" in refused.stderr, refused.stderr.count("\n")) == (True, 1)
    assert chat(*flags, "--api-key", "second-key").returncode == 0
