"""Kept free of imports: the kernel tests must run where only torch, numpy and pytest are installed."""

import pytest

pytest.register_assert_rewrite("tests.support")
