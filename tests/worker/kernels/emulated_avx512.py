"""A pytest plugin: the cpu kernels take their AVX-512 path with EMULATED_PRODUCTS, `bf16` or `integer`.

LLVM splits the vectors by itself. The one instruction that it cannot, the BF16 dot product, is spelled out.
Give it a FOURSTROKE_CACHE_DIR of its own: Numba's cache cannot tell these kernels from the usual ones.
"""

import importlib
import os
import sys

PACKAGE = "fourstroke.worker.kernels.cpu"

target, simd, kernel_cache = (
    importlib.import_module(f"{PACKAGE}.{name}") for name in ("target", "simd", "kernel_cache")
)
target.HAS_AVX512 = True
target.HAS_BF16_DOT, target.PREFERS_INTEGERS = (
    os.environ["EMULATED_PRODUCTS"] == products for products in ("bf16", "integer")
)


def call_or_emulate(builder, name, result, *arguments, call=simd.call):
    if "dpbf16ps" not in name:
        return call(builder, name, result, *arguments)
    total, *pairs = arguments
    for widen in (
        lambda words: builder.and_(words, simd.WORDS([-65536] * simd.LANES)),
        lambda words: builder.shl(words, simd.WORDS([16] * simd.LANES)),
    ):
        halves = [builder.bitcast(widen(builder.bitcast(each, simd.WORDS)), simd.FLOATS) for each in pairs]
        total = simd.emit_fma(builder, *halves, total)
    return total


simd.call = call_or_emulate
# The package has loaded its other modules already, with the real processor's constants.
for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
    if sys.modules[name] not in (target, simd, kernel_cache):
        del sys.modules[name]
package = importlib.import_module(PACKAGE)
assert package.target is target and sys.modules[f"{PACKAGE}.tiles"].TILE_ROWS == 12
