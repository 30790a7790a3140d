"""Imports little: the kernel tests must run where only torch, triton, numpy and pytest are installed."""

import pytest

pytest.register_assert_rewrite("tests.support")

import fourstroke.worker  # noqa: E402, F401 - limits OpenMP's spinning, before torch loads
from tests.support.gpu import choose_gpu_or_interpreter  # noqa: E402

choose_gpu_or_interpreter()
