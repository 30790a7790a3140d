"""Spreads calls over Numba's thread pool. `prange` would too, but takes several times as long to compile."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fourstroke.worker.kernels.cpu.simd import I8, I32, I64, Builder, Pointer, Value, call, claim
from fourstroke.worker.kernels.cpu.target import routine

FEW_ROWS = 16  # below this, waking the other threads costs more than it saves
TICKET_PITCH = 16  # integers between two threads' counters, so that they share no pair of cache lines

_BYTES, _INTEGERS = I8.as_pointer(), I64.as_pointer()
# The pool runs NumPy's inner loops: (first element, count, step, shared data).
_LOOP = ir.FunctionType(ir.VoidType(), [_INTEGERS, _INTEGERS, _INTEGERS, _BYTES])


def _share(typing: Any, task: Any, count: Any, spread: Any, *arguments: Any) -> Any:
    """Call `task(index, *arguments)` for each index below `count`; on all threads if `spread`."""
    given = types.StarArgTuple.from_types([types.unliteral(argument) for argument in arguments])
    compiled = task.dispatcher.get_compile_result(task.get_call_type(typing, (types.intp, *given), {}))

    def generate(context: Any, builder: Builder, _signature: Any, values: Any) -> Value:
        _, count, spread, packed = values
        context.add_linking_libs([compiled.library])
        loop = _define_loop(context, builder.module, compiled, packed.type)
        # The "elements" are the indices themselves: they start at address 0, one byte apart.
        operands = [cgutils.alloca_once_value(builder, each) for each in (I64(0), count, I64(1), packed)]
        operands[-1] = builder.bitcast(operands[-1], _BYTES)
        threads = cgutils.alloca_once_value(builder, I32(1))
        with builder.if_then(spread):
            builder.store(call(builder, "get_num_threads", I32), threads)
        threads = builder.load(threads)
        # Even a team of one costs the pool several system calls.
        with builder.if_else(builder.icmp_signed(">", threads, I32(1))) as (together, alone):
            with together:
                pointers = [builder.bitcast(pointer, _BYTES) for pointer in (loop, *operands)]
                call(builder, "numba_parallel_for", ir.VoidType(), *pointers, I64(0), I64(1), threads)
            with alone:
                builder.call(loop, operands)
        return context.get_dummy_value()

    return types.void(task, types.intp, types.boolean, given), generate


def _define_loop(context: Any, module: ir.Module, compiled: Any, packed_type: ir.Type) -> ir.Function:
    loop = ir.Function(module, _LOOP, module.get_unique_name("loop"))
    loop.linkage = "internal"
    loop.attributes.add("noinline")
    builder = ir.IRBuilder(loop.append_basic_block())
    first, count, _, data = loop.args
    arguments = cgutils.unpack_tuple(builder, builder.load(builder.bitcast(data, packed_type.as_pointer())))
    function, signature = context.declare_function(module, compiled.fndesc), compiled.signature
    with cgutils.for_range(builder, builder.load(count)) as step:
        index = builder.add(builder.load(first), step.index)
        context.call_conv.call_function(
            builder, function, signature.return_type, signature.args, [index, *arguments]
        )
    builder.ret_void()
    return loop


share = intrinsic(_share)


@routine
def next_unit(tickets: Pointer, units: int, threads: int, thread: int, owner: int) -> tuple[int, int]:
    """A unit of work, or `units` if none is left, and the owner to pass in next time; at first, `thread`.

    Each thread owns a run of units, since memory is fastest when read in order. Then it helps the others.
    """
    while owner < thread + threads:
        run = owner % threads
        unit = units * run // threads + claim(tickets + run * TICKET_PITCH)
        if unit < units * (run + 1) // threads:
            return unit, owner
        owner += 1
    return units, owner
