"""Vectors of 16 lanes, and pointers, as Numba values.

LLVM maps a vector to one AVX-512 register, two of AVX2 or four of NEON, so one source serves all.
Operators work lane by lane, and a scalar on the right stands for itself in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fourstroke.worker.kernels.cpu.target import HAS_FMA, Compiled

LANES = 16
I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

# Names for what Numba types at compile time.
Floats: TypeAlias = Any
Words: TypeAlias = Any
Pointer: TypeAlias = Any
# And for llvmlite's classes.
Value: TypeAlias = Any
Builder: TypeAlias = Any


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lane: types.Type) -> None:
        self.lane = lane
        super().__init__(f"Vector({lane})")


floats, words = Vector(types.float32), Vector(types.uint32)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, FLOATS if vector == floats else WORDS)


def instruction(typing: Callable[..., tuple[Any, Callable[..., Value]]]) -> Compiled:
    """Define an intrinsic. `typing` maps argument types to (signature, emit(builder, *arguments))."""

    def define(_context: Any, *arguments: Any) -> Any:
        signature, emit = typing(*arguments)

        def generate(context: Any, builder: Builder, packed: Any, values: Any) -> Value:
            given = zip(cgutils.unpack_tuple(builder, values[0]), arguments, signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, *each) for each in given))
            return context.get_dummy_value() if signature.return_type == types.void else result

        return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

    define.__name__ = define.__qualname__ = typing.__name__
    defined: Compiled = intrinsic(define)
    return defined


def call(builder: Builder, name: str, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Builder, first: Value, second: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: Builder, scalar: Value) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def emit_fma(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    if HAS_FMA:
        return call(builder, "llvm.fma.v16f32", FLOATS, left, right, addend)
    return builder.fadd(builder.fmul(left, right), addend)


def emit_prefetch(builder: Builder, pointer: Value, cache_level: int = 1) -> None:
    for_reading, locality, data = I32(0), I32(4 - cache_level), I32(1)
    address = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, data)


def _define_operator(function: Any, for_floats: str | None, for_words: str | None) -> None:
    type_callable(function)(lambda _: lambda left, right: left if isinstance(left, Vector) else None)

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        (vector, other), (left, right) = signature.args, values
        if not isinstance(other, Vector):
            right = broadcast(builder, context.cast(builder, right, other, vector.lane))
        return getattr(builder, str(for_floats if vector == floats else for_words))(left, right)

    lower_builtin(function, Vector, Vector)(generate)
    lower_builtin(function, Vector, types.Number)(generate)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.or_, None, "or_")
_define_operator(operator.xor, None, "xor")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "lshr")

type_callable(operator.add)(lambda _: lambda left, right: left if isinstance(left, types.CPointer) else None)


@lower_builtin(operator.add, types.CPointer, types.Integer)  # type: ignore[untyped-decorator]
def _advance(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.intp)])


@intrinsic  # type: ignore[untyped-decorator]
def start(_context: Any, array: Any) -> Any:
    """A pointer to an array's first element. It does not keep the array alive."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


def _reinterpret(lane: types.Type, lane_ir: ir.Type) -> Compiled:
    def typing(value: Any) -> Any:
        if isinstance(value, types.CPointer):
            return types.CPointer(lane)(value), lambda b, v: b.bitcast(v, lane_ir.as_pointer())
        if isinstance(value, Vector):
            return Vector(lane)(value), lambda b, v: b.bitcast(v, ir.VectorType(lane_ir, LANES))
        return lane(
            types.float32 if isinstance(value, types.Float) else types.uint32
        ), lambda b, v: b.bitcast(v, lane_ir)

    return instruction(typing)


# The same bits under another type: for a vector, a scalar, or what a pointer points at.
as_floats, as_words = _reinterpret(types.float32, F32), _reinterpret(types.uint32, I32)


@instruction
def address_of(pointer: Any) -> Any:
    return types.int64(pointer), lambda b, p: b.ptrtoint(p, I64)


@instruction
def words_at(address: Any) -> Any:
    return types.CPointer(types.uint32)(types.int64), lambda b, a: b.inttoptr(a, I32.as_pointer())


@instruction
def longs_at(address: Any) -> Any:
    return types.CPointer(types.int64)(types.int64), lambda b, a: b.inttoptr(a, I64.as_pointer())


@instruction
def stack(dtype: Any, count: Any) -> Any:
    """Room for `count` values of 4 or 8 bytes, until the routine returns. Never call it in a loop."""

    def emit(builder: Builder, _dtype: Value, size: Value) -> Value:
        room = builder.alloca({types.float32: F32, types.uint32: I32, types.int64: I64}[dtype.dtype], size)
        room.align = 64
        return room

    return types.CPointer(dtype.dtype)(dtype, types.intp), emit


@instruction
def counters(count: Any) -> Any:
    """Gives room as `stack` does, for that many counters at zero."""

    def emit(builder: Builder, size: Value) -> Value:
        room = builder.alloca(I64, size)
        room.align = 64
        cgutils.memset(builder, room, builder.mul(size, I64(8)), 0)
        return room

    return types.CPointer(types.int64)(types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def table(_context: Any, rows: Any, columns: Any) -> Any:
    """Gives room as `stack` does, for an int64 array."""
    kind = types.Array(types.int64, 2, "C")

    def generate(context: Any, builder: Builder, _signature: Any, shape: Any) -> Value:
        array, room = context.make_array(kind)(context, builder), builder.alloca(I64, builder.mul(*shape))
        strides = [builder.mul(shape[1], I64(8)), I64(8)]
        context.populate_array(array, data=room, shape=shape, strides=strides, itemsize=8, meminfo=None)
        return array._getvalue()

    return kind(types.intp, types.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def matrix_at(_context: Any, pointer: Any, rows: Any, columns: Any) -> Any:
    """Views the floats at `pointer` as an array."""
    kind = types.Array(types.float32, 2, "C")

    def generate(context: Any, builder: Builder, _signature: Any, values: Any) -> Value:
        array, (data, *shape) = context.make_array(kind)(context, builder), values
        strides = [builder.mul(shape[1], I64(4)), I64(4)]
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=4, meminfo=None)
        return array._getvalue()

    return kind(types.CPointer(types.float32), types.intp, types.intp), generate


@instruction
def claim(counter: Any) -> Any:
    """The next ticket of a counter that threads share."""
    return types.int64(counter), lambda b, p: b.atomic_rmw("add", p, I64(1), "monotonic")


@instruction
def prefetch(pointer: Any) -> Any:
    return types.void(pointer), emit_prefetch


@instruction
def splat(scalar: Any) -> Any:
    vector = floats if isinstance(scalar, types.Float) else words
    return vector(vector.lane), broadcast


def _memory(builder: Builder, pointer: Value, lane: types.Type) -> tuple[Value, ir.VectorType, str]:
    lane_ir, suffix = {types.float32: (F32, "f32"), types.uint32: (I32, "i32"), types.uint8: (I8, "i8")}[lane]
    stored = ir.VectorType(lane_ir, LANES)
    return builder.bitcast(pointer, stored.as_pointer()), stored, f"v16{suffix}.p0"


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


@instruction
def load(pointer: Any, count: Any) -> Any:
    """Up to 16 of the `count` values at `pointer`, and zeros after them. Bytes widen to words."""

    def emit(builder: Builder, source: Value, available: Value) -> Value:
        source, stored, suffix = _memory(builder, source, pointer.dtype)
        result = cgutils.alloca_once(builder, stored)
        with builder.if_else(builder.icmp_signed(">=", available, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(source, align=1), result)
            with part:
                mask = _first_lanes(builder, available)
                builder.store(
                    call(builder, f"llvm.masked.load.{suffix}", stored, source, I32(1), mask, stored(None)),
                    result,
                )
        return (
            builder.zext(builder.load(result), WORDS)
            if pointer.dtype == types.uint8
            else builder.load(result)
        )

    return (floats if pointer.dtype == types.float32 else words)(pointer, types.intp), emit


@instruction
def store(pointer: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes, or all 16. Words narrow to bytes if the pointer says so."""

    def emit(builder: Builder, target: Value, value: Value, room: Value) -> None:
        target, stored, suffix = _memory(builder, target, pointer.dtype)
        value = builder.trunc(value, stored) if pointer.dtype == types.uint8 else value
        with builder.if_else(builder.icmp_signed(">=", room, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(value, target, align=1)
            with part:
                mask = _first_lanes(builder, room)
                call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), value, target, I32(1), mask)

    return types.void(pointer, vector, types.intp), emit


@instruction
def fma(left: Any, right: Any, addend: Any) -> Any:
    return floats(floats, floats, floats), emit_fma


@instruction
def from_integers(vector: Any) -> Any:
    return floats(words), lambda b, v: b.sitofp(v, FLOATS)


@instruction
def if_less(left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Builder, a: Value, b: Value, yes: Value, no: Value) -> Value:
        compare = builder.fcmp_ordered if left == floats else builder.icmp_unsigned
        return builder.select(compare("<", a, b), yes, no)

    return then(left, left, then, then), emit


@instruction
def alternate_lanes(first: Any, second: Any) -> Any:
    """The even-numbered lanes of two vectors laid end to end, and the odd-numbered ones."""

    def emit(builder: Builder, a: Value, b: Value) -> Value:
        return cgutils.pack_array(
            builder, [shuffle(builder, a, b, list(range(odd, 2 * LANES, 2))) for odd in (0, 1)]
        )

    return types.UniTuple(first, 2)(first, first), emit


@instruction
def lane_sum(vector: Any) -> Any:
    def emit(builder: Builder, value: Value) -> Value:
        for distance in (8, 4, 2, 1):
            value = builder.fadd(
                value, shuffle(builder, value, value, [lane ^ distance for lane in range(LANES)])
            )
        return builder.extract_element(value, I32(0))

    return types.float32(floats), emit


@instruction
def lane_max(vector: Any) -> Any:
    return types.float32(floats), lambda b, v: call(b, "llvm.vector.reduce.fmax.v16f32", F32, v)
