"""Repairs to Triton's interpreter, which runs kernels on the CPU under TRITON_INTERPRET=1.

As shipped it multiplies BF16 matrices as integers, truncates to BF16 and misrounds FP8. Other BF16
arithmetic stays wrong, so kernels widen to float32 before they compute.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

_TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def repair() -> None:
    multiply, call = interpreter.InterpreterBuilder.create_dot, interpreter.InterpretedFunction.__call__
    patch_tensor = interpreter._patch_lang_tensor
    prepared: set[object] = set()

    def widened_dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
        return multiply(builder, _widen(left), _widen(right), *rest)

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        # Every call would patch the whole language again, which takes most of the interpreter's time.
        if helper in prepared:
            return helper.rewrite()(*args, **kwargs)
        prepared.add(helper)
        return call(helper, *args, **kwargs)

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda bound: int(bound.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
    interpreter._convert_float = _convert
    # Outside debug mode the check on every integer operation is computed and then ignored.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.InterpreterBuilder.create_dot = widened_dot
    interpreter.InterpretedFunction.__call__ = call_helper


def _convert(bits: NDArray[Any], source: Any, target: Any, rounding: object = None) -> NDArray[Any]:
    values = torch.from_numpy(bits.copy()).view(_TORCH_TYPES[source.scalar]).to(_TORCH_TYPES[target.scalar])
    return values.view(getattr(torch, f"uint{target.scalar.primitive_bitwidth}")).numpy()


def _widen(operand: Any) -> Any:
    values = _convert(operand.data, operand.dtype, tl.float32).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)
