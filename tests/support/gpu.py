"""Triton's tests run on the GPU if there is one, and in the interpreter if not."""

import os

from fourstroke.worker.config import probe


def choose_gpu_or_interpreter():
    """Triton reads the variable when it is first imported, so this must come before anything imports it."""
    if probe.interpreting():
        return None
    try:
        return probe.find_gpu()
    except probe.NoGpu:
        os.environ["TRITON_INTERPRET"] = "1"
        return None
