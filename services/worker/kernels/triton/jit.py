"""How kernels are declared, and what each does first."""

import inspect
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language import target_info

from fourstroke.common.settings import cache_folder
from fourstroke.worker.kernels.triton.kernel_cache import ForgivingCacheManager

INTERPRETED: bool = triton.knobs.runtime.interpret
COMPILED = tl.constexpr(not INTERPRETED)

if INTERPRETED:
    from fourstroke.worker.kernels.triton.interpreter import repair

    repair()
else:
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or ForgivingCacheManager


@cache
def varying_parameters(function: Callable[..., None]) -> list[str]:
    return [name for name, kind in inspect.get_annotations(function).items() if kind is int]


def kernel(function: Callable[..., None]) -> Any:
    """A Triton kernel, whose parameters are tensors, then `int`s, then constants. It must call `follow`.

    The `int`s vary from step to step, so their values never recompile it.
    """
    return triton.jit(function, do_not_specialize=varying_parameters(function))


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(function)


@helper
def follow() -> None:
    """Wait for the previous kernel's results, and let the next kernel start loading.

    Under programmatic dependent launch a kernel starts early. Before this call it may touch only weights.
    """
    if COMPILED and target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@helper
def prefetch(starts: tl.tensor, BYTES: tl.constexpr) -> None:
    """Ask the L2 cache for BYTES from each pointer. Both must be multiples of 16."""
    if COMPILED and target_info.cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; // $0",
            "=r,l,r",
            [starts.to(tl.int64), tl.full(starts.shape, BYTES, tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def padded(width: int, least: int = 16) -> int:
    """The side of a tile that holds `width`: a power of two, by default large enough for a product."""
    return max(1 << (width - 1).bit_length(), least)


def power_of_two_within(limit: int) -> int:
    """Thresholds on rows are powers of two, so a profile run that halves its rows meets every kernel."""
    return 1 << max(limit.bit_length() - 1, 0)
