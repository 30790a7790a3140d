"""The inner loops of every product: a tile of sums, held in registers.

Each sum is one chain in ascending order of depth, whatever the tile's shape and whichever rows
share it. That is why a row's bits never depend on its batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fourstroke.worker.kernels.cpu import simd
from fourstroke.worker.kernels.cpu.simd import FLOATS, I32, I64, LANES, WORDS, Builder, Value
from fourstroke.worker.kernels.cpu.target import FEATURES, HAS_AVX512, HAS_BF16_DOT, PREFERS_INTEGERS

# What the words of the two operands hold.
PLAIN = 0  # float32 times float32
WIDENED = 1  # float32 times BF16 pairs, widened in registers
PAIRED = 2  # pairs times pairs, by the BF16 dot product instruction
INTEGER = 3  # pairs of 16-bit integers on both sides; the sums are 32-bit integers

PANEL = 2 * LANES  # columns of a tile
TILE_ROWS = 12 if HAS_AVX512 else 6
THIN_ROWS = 4 if HAS_AVX512 else 2  # up to here, a tile is faster than memory
PREFETCH_WORDS = 512
CODES = 0x87FF87FF  # the bits of a squeezed pair; the four between sign and exponent are free
FOURTH_SHIFTS = (11, 7, 3)

_BOTH_COLUMNS_UP_TO = TILE_ROWS if HAS_AVX512 else 2  # taller tiles take one column at a time
DOT_KINDS = (PAIRED,) if HAS_BF16_DOT else (INTEGER,) if PREFERS_INTEGERS else ()
_HALVES = ir.VectorType(ir.IntType(16), PANEL)


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), PANEL)


def _multiply_add(b: Builder, kind: int, left: Value, right: Value, total: Value) -> Value:
    if kind == PAIRED:
        pairs = [b.bitcast(operand, _BFLOATS) for operand in (left, right)]
        return simd.call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    if kind == INTEGER:
        products = _integer_dots(b, b.bitcast(left, _HALVES), b.bitcast(right, _HALVES))
        return b.bitcast(b.add(b.bitcast(total, WORDS), products), FLOATS)
    return simd.emit_fma(b, b.bitcast(left, FLOATS), b.bitcast(right, FLOATS), total)


def _integer_dots(b: Builder, *operands: Value) -> Value:
    if "avx512bw" in FEATURES:
        return simd.call(b, "llvm.x86.avx512.pmaddw.d.512", WORDS, *operands)
    halves = []
    for first in (0, LANES):
        narrow = [simd.shuffle(b, each, each, list(range(first, first + LANES))) for each in operands]
        halves.append(simd.call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, LANES // 2), *narrow))
    return simd.shuffle(b, halves[0], halves[1], list(range(LANES)))


class RegisterTile:
    def __init__(self, builder: Builder, rows: int, columns: int) -> None:
        self.builder = builder
        self.sums = [
            [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(columns)] for _ in range(rows)
        ]

    def add(self, kind: int, scalars: Sequence[Value], vectors: Sequence[Value]) -> None:
        """sums[r][c] += (the word at scalars[r]) * vectors[c]"""
        b = self.builder
        for pointer, sums in zip(scalars, self.sums, strict=True):
            scalar = simd.broadcast(b, b.load(pointer))
            for vector, total in zip(vectors, sums, strict=True):
                b.store(_multiply_add(b, kind, vector, scalar, b.load(total)), total)

    def add_step(self, kind: int, rows: Sequence[Value], step: Value, vectors: Sequence[Value]) -> None:
        b = self.builder
        if kind != WIDENED:
            self.add(kind, [advanced(b, row, step) for row in rows], vectors)
            return
        evens = [advanced(b, row, step, step) for row in rows]
        self.add(PLAIN, evens, [b.shl(v, _words(16)) for v in vectors])
        self.add(
            PLAIN, [advanced(b, even, I64(1)) for even in evens], [b.and_(v, _words(-65536)) for v in vectors]
        )

    def write(self, out: Value, stride: Value, arrange: Callable[[list[Value]], list[Value]] = list) -> None:
        b = self.builder
        for row, sums in enumerate(self.sums):
            for column, total in enumerate(arrange([b.load(each) for each in sums])):
                target = advanced(b, out, b.mul(stride, I64(row)), I64(column * LANES))
                b.store(total, b.bitcast(target, FLOATS.as_pointer()), align=4)


def advanced(b: Builder, pointer: Value, *offsets: Value) -> Value:
    for offset in offsets:
        pointer = b.gep(pointer, [offset])
    return pointer


def _words(value: int) -> Value:
    return WORDS([value] * LANES)


def vector_at(b: Builder, pointer: Value) -> Value:
    return b.load(b.bitcast(pointer, WORDS.as_pointer()), align=4)


@contextmanager
def repeat(b: Builder, count: Value) -> Iterator[Value]:
    with cgutils.for_range(b, count) as loop:
        yield loop.index


def cases(b: Builder, selector: Value, choices: Sequence[int]) -> Iterator[int]:
    """Emit the caller's loop body once for each value that `selector` may have at run time."""
    done = b.append_basic_block()
    switch = b.switch(selector, done)
    for choice in choices:
        b.position_at_end(case := b.append_basic_block())
        switch.add_case(I64(choice), case)
        yield choice
        b.branch(done)
    b.position_at_end(done)


def shapes(b: Builder, kind: Value, kinds: Sequence[int], rows: Value) -> Iterator[tuple[int, int, range]]:
    """Each (kind, rows, columns of one pass) to be emitted."""
    for each_kind in cases(b, kind, kinds):
        for height in cases(b, rows, range(1, TILE_ROWS + 1)):
            for columns in [range(2)] if height <= _BOTH_COLUMNS_UP_TO else [range(1), range(1, 2)]:
                yield each_kind, height, columns


INT, WORD_POINTER = types.intp, types.CPointer(types.uint32)
FLOAT_POINTER = types.CPointer(types.float32)


@simd.instruction
def multiply_tile(*_: Any) -> Any:
    """out [rows, PANEL] = left [rows, depth] @ panel [steps, PANEL]; rows of `left` are `stride` apart.

    A tall tile leaves memory idle, so it prefetches from `ahead` on, `pace` words for each line of the panel.
    """

    def emit(
        b: Builder, kinds: Value, rows: Value, left: Value, stride: Value, panel: Value, steps: Value,
        out: Value, ahead: Value, pace: Value,
    ) -> None:  # fmt: skip
        for kind, height, columns in shapes(b, kinds, (PLAIN, WIDENED, *DOT_KINDS), rows):
            tile = RegisterTile(b, height, len(columns))
            starts = [advanced(b, left, b.mul(stride, I64(row))) for row in range(height)]
            with repeat(b, steps) as step:
                lines = [
                    advanced(b, panel, b.mul(step, I64(PANEL)), I64(column * LANES)) for column in columns
                ]
                for line in lines:
                    simd.emit_prefetch(b, advanced(b, line, I64(PREFETCH_WORDS)))
                for column in columns if height > THIN_ROWS else ():
                    read = b.add(b.mul(steps, I64(column)), step)
                    simd.emit_prefetch(b, advanced(b, ahead, b.mul(read, pace)), cache_level=2)
                vectors = [vector_at(b, line) for line in lines]
                tile.add_step(kind, starts, step, vectors)
            tile.write(advanced(b, out, I64(columns[0] * LANES)), I64(PANEL))

    return types.void(INT, INT, WORD_POINTER, INT, WORD_POINTER, INT, FLOAT_POINTER, WORD_POINTER, INT), emit


def emit_fourth(b: Builder, *lines: Value) -> Value:
    """The free bits of three lines, moved to where a fourth has its codes. The encoder cancels the rest."""
    moved = [b.lshr(line, line.type(shift)) for line, shift in zip(lines, FOURTH_SHIFTS, strict=True)]
    return reduce(b.xor, moved, b.shl(lines[-1], lines[-1].type(1)))


def _expand(b: Builder, kind: int, first_line: Value, header: Value) -> Iterator[Value]:
    """Four steps of pairs from three lines of a squeezed panel."""
    lines = [vector_at(b, advanced(b, first_line, I64(line * PANEL))) for line in range(3)]
    floors = b.or_(b.and_(header, _words(-65536)), b.lshr(header, _words(16)))
    rounders = b.bitcast(b.shl(header, _words(16)), FLOATS)
    for line in (*lines, emit_fourth(b, *lines)):
        if kind != INTEGER:
            yield b.add(b.and_(line, _words(CODES)), floors)
            continue
        codes = [b.and_(each, _words(CODES >> 16 << 16)) for each in (b.shl(line, _words(16)), line)]
        even, odd = (b.bitcast(b.fadd(b.bitcast(code, FLOATS), rounders), WORDS) for code in codes)
        yield b.or_(b.and_(even, _words(0xFFFF)), b.shl(odd, _words(16)))


def _quads(b: Builder, lines: Value, steps: Value) -> Iterator[tuple[Value, Value]]:
    """Emit the caller's loop body for each four steps of a squeezed panel: the first step, and its lines."""
    with repeat(b, b.udiv(steps, I64(4))) as quad:
        first_line = advanced(b, lines, b.mul(quad, I64(3 * PANEL)))
        for ahead in range(PREFETCH_WORDS, PREFETCH_WORDS + 3 * PANEL, LANES):
            simd.emit_prefetch(b, advanced(b, first_line, I64(ahead)))
        yield b.mul(quad, I64(4)), first_line


@simd.instruction
def expand(*_: Any) -> Any:
    """Write the lines of a squeezed panel as a whole one. Its strays become floors, or as integers zero."""

    def emit(b: Builder, kinds: Value, header: Value, lines: Value, steps: Value, out: Value) -> None:
        headers = {half: vector_at(b, advanced(b, header, I64(half))) for half in (0, LANES)}
        for kind in cases(b, kinds, (WIDENED, *DOT_KINDS)):
            for first, line in _quads(b, lines, steps):
                for half in headers:
                    for step, pairs in enumerate(
                        _expand(b, kind, advanced(b, line, I64(half)), headers[half])
                    ):
                        target = advanced(b, out, b.mul(first, I64(PANEL)), I64(step * PANEL + half))
                        b.store(pairs, b.bitcast(target, WORDS.as_pointer()), align=4)

    return types.void(INT, WORD_POINTER, WORD_POINTER, INT, WORD_POINTER), emit


@simd.instruction
def squeezed_tile(*_: Any) -> Any:
    """As `multiply_tile`, for up to THIN_ROWS rows and a squeezed panel, which it expands in registers."""

    def emit(
        b: Builder, kinds: Value, rows: Value, left: Value, stride: Value, header: Value, lines: Value,
        steps: Value, out: Value,
    ) -> None:  # fmt: skip
        headers = {half: vector_at(b, advanced(b, header, I64(half))) for half in (0, LANES)}
        for kind in cases(b, kinds, (WIDENED, *DOT_KINDS)):
            for height in cases(b, rows, range(1, THIN_ROWS + 1)):
                halves = {half: RegisterTile(b, height, 1) for half in (0, LANES)}
                starts = [advanced(b, left, b.mul(stride, I64(row))) for row in range(height)]
                for first, line in _quads(b, lines, steps):
                    for half, tile in halves.items():
                        expanded = _expand(b, kind, advanced(b, line, I64(half)), headers[half])
                        for step, pairs in enumerate(expanded):
                            tile.add_step(kind, starts, b.add(first, I64(step)), [pairs])
                for half, tile in halves.items():
                    tile.write(advanced(b, out, I64(half)), I64(PANEL))

    return types.void(INT, INT, WORD_POINTER, INT, WORD_POINTER, WORD_POINTER, INT, FLOAT_POINTER), emit
