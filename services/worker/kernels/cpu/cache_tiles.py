"""Tiles that read their keys and values where the cache holds them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fourstroke.worker.kernels.cpu import simd
from fourstroke.worker.kernels.cpu.simd import I32, I64, LANES, WORDS, Builder, Value
from fourstroke.worker.kernels.cpu.target import HAS_AVX512, HAS_BF16_DOT
from fourstroke.worker.kernels.cpu.tiles import (
    DOT_KINDS,
    FLOAT_POINTER,
    INT,
    PAIRED,
    PLAIN,
    TILE_ROWS,
    WIDENED,
    WORD_POINTER,
    RegisterTile,
    advanced,
    cases,
    repeat,
    shapes,
    vector_at,
)

_I16, _ADDRESSES = ir.IntType(16), types.CPointer(types.int64)


def _key(b: Builder, addresses: Value, index: Value) -> Value:
    return b.inttoptr(b.load(advanced(b, addresses, index)), I32.as_pointer())


@simd.instruction
def score_tile(*_: Any) -> Any:
    """out [TILE_ROWS, 16 heads] = keys @ queries [words, 16 heads], prefetching the next tile's keys.

    It takes `lines` times 16 words of both, from word `offset`.
    """

    def emit(
        b: Builder, kinds: Value, addresses: Value, queries: Value, offset: Value, lines: Value, out: Value
    ) -> None:
        for kind in cases(b, kinds, (PLAIN, *DOT_KINDS)):
            tile = RegisterTile(b, TILE_ROWS, 1)
            keys = [_key(b, addresses, I64(row)) for row in range(TILE_ROWS)]
            with repeat(b, lines) as line:
                first = b.add(offset, b.mul(line, I64(LANES)))
                for row in range(TILE_ROWS):
                    simd.emit_prefetch(b, advanced(b, _key(b, addresses, I64(TILE_ROWS + row)), first))
                with repeat(b, I64(LANES)) as word:
                    step = b.add(first, word)
                    heads = vector_at(b, advanced(b, queries, b.mul(step, I64(LANES))))
                    tile.add(kind, [advanced(b, key, step) for key in keys], [heads])
            tile.write(out, I64(LANES))

    return types.void(INT, _ADDRESSES, WORD_POINTER, INT, INT, FLOAT_POINTER), emit


def _zipped_order(vectors: int) -> list[int]:
    """The column that each lane gets. x86 zips fastest within 128-bit quarters."""
    quarters = range(0, vectors * LANES, 8)
    return [quarter + upper + lane for upper in (0, 4) for quarter in quarters for lane in range(4)]


def _by_vector(lanes: list[int]) -> list[list[int]]:
    return [lanes[first : first + LANES] for first in range(0, len(lanes), LANES)]


def _zip_keys(b: Builder, keys: list[Value], vectors: int) -> list[Value]:
    """Pair each 16-bit value of one key with the other's."""
    values = vectors * LANES
    first, second = (
        b.load(b.bitcast(key, ir.VectorType(_I16, values).as_pointer()), align=4) for key in keys
    )
    orders = [[at + key for at in each for key in (0, values)] for each in _by_vector(_zipped_order(vectors))]
    return [b.bitcast(simd.shuffle(b, first, second, order), WORDS) for order in orders]


def _unzip_columns(b: Builder, sums: list[Value]) -> list[Value]:
    order = _zipped_order(len(sums))
    lanes = [order.index(column) for column in range(len(order))]
    return [simd.shuffle(b, sums[0], sums[-1], each) for each in _by_vector(lanes)]


@simd.instruction
def mix_tile(*_: Any) -> Any:
    """out [heads, PANEL] = shares [steps, 16 heads].T @ the keys' PANEL values from word `offset`.

    A step of pairs takes two keys, whose shares make one pair.
    """

    def emit(
        b: Builder, kinds: Value, heads: Value, shares: Value, addresses: Value, offset: Value, steps: Value,
        out: Value, stride: Value,
    ) -> None:  # fmt: skip
        for kind, height, columns in shapes(b, kinds, (PLAIN, *DOT_KINDS), heads):
            tile = RegisterTile(b, height, len(columns))
            with repeat(b, steps) as step:
                if kind != PLAIN:
                    keys = [_key(b, addresses, b.add(b.add(step, step), I64(odd))) for odd in (0, 1)]
                    firsts = [advanced(b, key, offset, I64(columns[0] * LANES // 2)) for key in keys]
                    vectors = _zip_keys(b, firsts, len(columns))
                else:
                    key = _key(b, addresses, step)
                    vectors = [
                        vector_at(b, advanced(b, key, offset, I64(column * LANES))) for column in columns
                    ]
                tile.add(
                    kind,
                    [advanced(b, shares, b.mul(step, I64(LANES)), I64(head)) for head in range(height)],
                    vectors,
                )
            arrange = (lambda sums: _unzip_columns(b, sums)) if kind != PLAIN else list
            tile.write(advanced(b, out, I64(columns[0] * LANES)), stride, arrange)

    return types.void(INT, INT, WORD_POINTER, _ADDRESSES, INT, INT, FLOAT_POINTER, INT), emit


PAGED_ROWS = 12 if HAS_AVX512 else 4  # with 16 registers, a taller tile spills its sums
RUN_FIELDS = 3  # the address of a run's first line, its steps, and the address to prefetch from


@simd.instruction
def paged_tile(*_: Any) -> Any:
    """out [rows, 16] = left [rows, depth] @ a matrix whose lines lie in `count` runs.

    A step takes 16 words from `offset` in a line, and a run's lines are `pitch` words apart.
    """

    def emit(
        b: Builder, kinds: Value, rows: Value, left: Value, stride: Value, runs: Value, count: Value,
        offset: Value, pitch: Value, out: Value, out_stride: Value,
    ) -> None:  # fmt: skip
        for kind in cases(b, kinds, (PLAIN, PAIRED if HAS_BF16_DOT else WIDENED)):
            for height in cases(b, rows, range(1, PAGED_ROWS + 1)):
                tile, cursor = RegisterTile(b, height, 1), cgutils.alloca_once_value(b, left)
                with repeat(b, count) as index:
                    run = advanced(b, runs, b.mul(index, I64(RUN_FIELDS)))
                    lines, steps = advanced(b, _key(b, run, I64(0)), offset), b.load(advanced(b, run, I64(1)))
                    ahead = advanced(
                        b, _key(b, run, I64(2)), b.mul(offset, steps)
                    )  # in order: memory is faster so
                    with repeat(b, steps) as step:
                        simd.emit_prefetch(b, advanced(b, ahead, b.mul(step, I64(LANES))))
                        vector, first = vector_at(b, advanced(b, lines, b.mul(step, pitch))), b.load(cursor)
                        scalars = [advanced(b, first, b.mul(stride, I64(row))) for row in range(height)]
                        tile.add_step(kind, scalars, I64(0), [vector])
                        b.store(advanced(b, first, I64(2 if kind == WIDENED else 1)), cursor)
                tile.write(out, out_stride)

    return types.void(INT, INT, WORD_POINTER, INT, _ADDRESSES, INT, INT, INT, FLOAT_POINTER, INT), emit
