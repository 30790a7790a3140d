"""Launching without Triton's own lookup."""

import ast
import inspect
import pkgutil
import subprocess
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from fourstroke.worker.config.families import Tile
from fourstroke.worker.device.launcher import Launcher
from fourstroke.worker.kernels import triton as package
from tests.support.server import clean_environment


def scale(x: tl.tensor, extra: tl.tensor, count: int, GAIN: tl.constexpr):
    pass


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock(**{"active.get_current_stream.return_value": 7}))
    return mock.Mock(fn=scale)


def test_a_known_variant_gets_addresses_and_the_current_stream(kernel):
    launcher, first, second = Launcher(kernel), torch.zeros(8), torch.zeros(9)
    launcher.launch((3,), Tile(), (first, None, 8, 2.0), pdl=False)
    launcher.launch((4, 2), Tile(), (second, None, 9, 2.0), pdl=False)
    compiled = kernel.run.return_value
    assert kernel.run.call_count == 1
    where = 4, 2, 1, 7, compiled.function, compiled.packed_metadata
    compiled.run.assert_called_once_with(*where, None, None, None, second.data_ptr(), None, 9, 2.0)


def test_whatever_triton_compiles_for_makes_another_variant(kernel):
    launcher, x = Launcher(kernel), torch.zeros(8)
    launches = [
        (Tile(), (x, None, 8, 2.0)),
        (Tile(warps=8), (x, None, 8, 2.0)),
        (Tile(stages=2), (x, None, 8, 2.0)),
        (Tile(), (x[1:], None, 8, 2.0)),
        (Tile(), (x.half(), None, 8, 2.0)),
        (Tile(), (x, x, 8, 2.0)),
        (Tile(), (x, None, 8, 3.0)),
    ]
    for tile, args in launches * 2:
        launcher.launch((1,), tile, args, pdl=False)
    assert kernel.run.call_count == kernel.run.return_value.run.call_count == len(launches)


def test_every_kernel_waits_for_the_one_before_it():
    """A kernel that could end without waiting would let the next one overtake its predecessor."""
    kernels = [
        node
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for node in ast.parse(inspect.getsource(import_module(module.name))).body
        if isinstance(node, ast.FunctionDef) and "kernel" in map(ast.unparse, node.decorator_list)
    ]
    assert len(kernels) > 15
    for node in kernels:
        statements = [ast.unparse(statement) for statement in node.body]
        before = " ".join(statements[: statements.index("follow()")])
        assert "return" not in before and "store" not in before, node.name


@pytest.mark.slow
def test_the_driver_gets_what_triton_would_give_it():
    command = [sys.executable, "-m", "benchmarks.launches", "--repeats", "1"]
    done = subprocess.run(command, env=clean_environment({}), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "prefill of 600" in done.stdout
