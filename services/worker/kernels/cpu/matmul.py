"""One grouped product serves linear layers, experts and per-head projections."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.formats import round_up
from fourstroke.worker.kernels.cpu import arithmetic, integers, panels, simd, tiles
from fourstroke.worker.kernels.cpu.balance import balance
from fourstroke.worker.kernels.cpu.integers import STRETCH, STRETCH_WORDS
from fourstroke.worker.kernels.cpu.machine import FLOAT, Array, Machine
from fourstroke.worker.kernels.cpu.panels import ADDRESS, ENTRY_FIELDS, STRAYS, WHOLE
from fourstroke.worker.kernels.cpu.records import as_record, read_record
from fourstroke.worker.kernels.cpu.simd import LANES, Pointer, as_floats, load, splat, start, store
from fourstroke.worker.kernels.cpu.target import kernel, routine
from fourstroke.worker.kernels.cpu.threads import FEW_ROWS, TICKET_PITCH, next_unit, share
from fourstroke.worker.kernels.cpu.tiles import INTEGER, PAIRED, PANEL, PLAIN, THIN_ROWS, TILE_ROWS, WIDENED

BLOCK_WORDS = 96 << 10  # the operand rows that meet one panel should stay in the level-2 cache
FEW_WORDS = 32 << 10  # one thread multiplies this many weights before another has started
LEAST_BLOCK_TILES = 6  # which share the cost of expanding a panel
NO_GAINS = np.zeros((0, 0), np.float32)


class Grouping(NamedTuple):
    """Group g multiplies the products order[starts[g] : starts[g + 1]]. Product p is row p of the result."""

    order: Array
    starts: Array


@lru_cache(maxsize=64)
def round_robin(products: int, groups: int) -> Grouping:
    order = np.arange(products, dtype=np.int32).reshape(-1, groups).T.flatten()
    return Grouping(order, np.arange(groups + 1, dtype=np.int32) * np.int32(products // groups))


class Layout(NamedTuple):
    """What kernels know of a `Matrix`. The first three are addresses of its arrays, or zero for none."""

    entries: int
    gains: int
    bias: int
    panels: int
    width: int
    depth: int
    steps: int
    kind: int
    gated: int
    stride: int  # words of an operand row as floats or BF16 pairs
    stretches: int  # of an operand row as integers


LAYOUT_FIELDS = len(Layout._fields)


class ProductChain:
    """Multiplies by several matrices in turn, in one kernel call. A subclass keeps the matrices alive."""

    def __init__(self, machine: Machine, groups: int, *layouts: Layout) -> None:
        self.machine, self.groups, self.width = machine, groups, layouts[-1].width
        self.layouts = as_record(*layouts)

    def __call__(self, x: Array, grouping: Grouping | None = None, fan: int = 1) -> Array:
        """Product p reads the first `depth` values of x[p // fan]. By default the groups take turns."""
        order, starts = grouping or round_robin(len(x), self.groups)
        out = np.empty((len(order), self.width), FLOAT)
        self.machine.run(multiply, np.ascontiguousarray(x), fan, order, starts, self.layouts, out)
        return out


class Matrix(ProductChain):
    """`groups` matrices of one shape, [width, depth]. A gated one is a gate above an up projection."""

    def __init__(
        self,
        machine: Machine,
        read: Callable[[int], Tensor],
        groups: int = 1,
        gated: bool = False,
        bias: Tensor | None = None,
    ) -> None:
        plain = machine.exact and not all(_fits_bf16(read(group)) for group in range(groups))
        self.kind = PLAIN if plain else PAIRED if machine.paired else WIDENED
        entries, gains = [], []
        for group in range(groups):
            matrix = read(group)
            self.width, self.depth = len(matrix) // (1 + gated), matrix.shape[1]
            self.steps = self.depth if plain else -(-self.depth // 2)
            matrix = _interleave_halves(matrix) if gated else matrix
            uneven = np.zeros(-(-len(matrix) // PANEL), bool)
            if machine.integer:
                matrix, own_gains, uneven = balance(matrix)
                gains.append(own_gains)
            dtype = torch.float32 if plain else torch.bfloat16
            entries.append(panels.pack(machine, matrix, dtype, self.steps, stay_whole=uneven))
        self.entries = np.stack(entries)
        self.gains = np.stack(gains) if any((each != 1).any() for each in gains) else NO_GAINS
        self.bias = np.zeros(0, np.float32) if bias is None else bias.float().numpy().copy()
        # The weights of a whole panel are too far apart in size for integers.
        by_integers = (self.entries[:, :, STRAYS] != WHOLE) & machine.integer
        self.stretches = -(-self.depth // STRETCH) if by_integers.any() else 0
        # An odd number of cache lines, so that the rows of a tile fall into different cache sets.
        stride = round_up(self.depth, 4 * LANES) // (2 if self.kind == PAIRED else 1) + LANES
        self.stride = 0 if by_integers.all() else stride
        self.layout = Layout(
            _address(self.entries), _address(self.gains), _address(self.bias), self.entries.shape[1],
            self.width, self.depth, self.steps, self.kind, gated, self.stride, self.stretches,
        )  # fmt: skip
        super().__init__(machine, groups, self.layout)


def _address(array: Array) -> int:
    return array.ctypes.data if array.size else 0


def _fits_bf16(matrix: Tensor) -> bool:
    return matrix.dtype == torch.bfloat16 or torch.equal(matrix.bfloat16().to(matrix.dtype), matrix)


def _interleave_halves(matrix: Tensor) -> Tensor:
    """Give each panel 16 gate columns and the 16 up columns that go with them."""
    halves = matrix.unflatten(0, (2, -1))
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    interleaved: Tensor = halves.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)
    return interleaved


@kernel
def multiply(
    x: Array, fan: int, order: Array, starts: Array, layouts: Array, out: Array, scratch: Array, threads: int
) -> int:
    words: int = scratch_words(layouts, len(order), threads)
    if words > len(scratch):
        return words
    rows, last = len(order), len(layouts) // LAYOUT_FIELDS - 1
    source, pitch, room = start(x), x.shape[1], start(scratch)
    blocks = simd.table(len(starts) + rows // (LEAST_BLOCK_TILES * TILE_ROWS), 3)
    tickets = simd.counters((last + 1) * threads * TICKET_PITCH)
    for number in range(last + 1):
        layout, target = read_record(Layout, layouts, number), start(out)
        if number < last:
            target, room = as_floats(room), room + rows * -(-layout.width // LANES) * LANES
        share(
            _gather, rows, rows * layout.depth >= FEW_ROWS * 1024,
            source, pitch, 1 if number else fan, order, starts, layout, room,
        )  # fmt: skip
        row_words = layout.steps if layout.stretches else layout.stride
        block_rows = max(BLOCK_WORDS // row_words // TILE_ROWS, LEAST_BLOCK_TILES) * TILE_ROWS
        count = _list_blocks(starts, block_rows, blocks)
        share(
            _take_tasks, threads, rows * layout.panels * layout.steps * PANEL >= FEW_WORDS,
            blocks, count, tickets + number * threads * TICKET_PITCH, threads, order, layout, room, target,
        )  # fmt: skip
        source, pitch = target, layout.width
    return 0


@routine
def scratch_words(layouts: Array, rows: int, threads: int) -> int:
    """Scratch is [inner results | rows as floats or BF16 pairs | as integers | a panel for each thread]."""
    words = results = 0
    count = len(layouts) // LAYOUT_FIELDS
    for number in range(count):
        layout = read_record(Layout, layouts, number)
        results += rows * -(-layout.width // LANES) * LANES if number < count - 1 else 0
        operands = rows * (layout.stride + layout.stretches * STRETCH_WORDS)
        words = max(words, results + operands + threads * layout.steps * PANEL)
    return words


@routine
def _gather(
    row: int, x: Pointer, pitch: int, fan: int, order: Array, starts: Array, layout: Layout, room: Pointer
) -> None:
    source, depth, stride = x + order[row] // fan * pitch, layout.depth, layout.stride
    following = x + order[min(row + 1, len(order) - 1)] // fan * pitch
    for at in range(0, min(depth, STRETCH), LANES):
        simd.prefetch(following + at)
    if layout.gains:
        balanced, gains = simd.stack(np.float32, depth), as_floats(simd.words_at(layout.gains))
        arithmetic.multiply(source, gains + _group_of(row, starts) * depth, depth, balanced)
        source = balanced
    arithmetic.put_operand(source, depth, room + row * stride, stride, layout.kind == PAIRED)
    if layout.stretches:
        integers.put_stretches(source, depth, room + len(order) * stride + row * STRETCH_WORDS, len(order))


@routine
def _group_of(row: int, starts: Array) -> int:
    """A row past every group, which is never multiplied, gets the last."""
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= row else (low, middle)
    return low


@routine
def _list_blocks(starts: Array, block_rows: int, blocks: Array) -> int:
    """Cut each group's rows into even blocks of (group, first row, end row)."""
    count = 0
    for group in range(len(starts) - 1):
        first, rows = starts[group], starts[group + 1] - starts[group]
        parts = -(-rows // block_rows)
        for part in range(parts):
            blocks[count, 0] = group
            blocks[count, 1] = first + rows * part // parts
            blocks[count, 2] = first + rows * (part + 1) // parts
            count += 1
    return count


@routine
def _take_tasks(
    thread: int, blocks: Array, count: int, tickets: Pointer, threads: int, order: Array, layout: Layout,
    room: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """A unit of work is one block of rows times one panel."""
    steps, kind, stride, stretches = layout.steps, layout.kind, layout.stride, layout.stretches
    units = count * layout.panels
    sums = simd.stack(np.float32, TILE_ROWS * PANEL)
    rounded = room + len(order) * stride
    expanded = rounded + stretches * len(order) * STRETCH_WORDS + thread * steps * PANEL
    unit, owner = next_unit(tickets, units, threads, thread, thread)
    while unit < units:
        block, panel = divmod(unit, layout.panels)
        row, end = blocks[block, 1], blocks[block, 2]
        stored, strays = _panel_of(unit, blocks, layout)
        ahead, _ = _panel_of(min(unit + 1, units - 1), blocks, layout)
        thin, whole = strays != WHOLE and end - row <= THIN_ROWS, stored
        integer = strays != WHOLE and stretches > 0
        if strays != WHOLE and not thin:
            tiles.expand(INTEGER if integer else kind, stored, panels.lines_from(stored, 0), steps, expanded)
            whole = expanded
        tile_count = -((row - end) // TILE_ROWS)
        portion = panels.words_of(steps, strays) // tile_count  # of the following panel, for a tile to fetch
        pace = -(-portion // (2 * steps))
        for tile in range(tile_count):
            rows = (end - row) // (tile_count - tile)  # even tiles: a thin one would wait on its own sums
            fetch = ahead + tile * portion
            for each in range(0 if thin else rows):
                _prefetch_result(panel, layout.gated, out + order[row + each] * layout.width)
            if integer:
                left, pitch = rounded + row * STRETCH_WORDS, len(order) * STRETCH_WORDS
                _multiply_integers(thin, rows, left, pitch, stored, whole, steps, sums, fetch, pace)
            else:
                left = room + row * stride
                _multiply_floats(kind, thin, rows, left, stride, whole, steps, sums, fetch, pace)
                panels.add_strays(stored, steps, strays, left, stride, kind == PAIRED, rows, sums)
            for each in range(rows):
                _finish(sums + each * PANEL, panel, layout, out + order[row + each] * layout.width)
            row += rows
        unit, owner = next_unit(tickets, units, threads, thread, owner)


@routine
def _multiply_floats(
    kind: int, thin: bool, rows: int, left: Pointer, stride: int, panel: Pointer, steps: int, sums: Pointer,
    fetch: Pointer, pace: int,
) -> None:  # fmt: skip
    if thin:
        tiles.squeezed_tile(kind, rows, left, stride, panel, panels.lines_from(panel, 0), steps, sums)
    else:
        tiles.multiply_tile(kind, rows, left, stride, panel, steps, sums, fetch, pace)


@routine
def _multiply_integers(
    thin: bool, rows: int, left: Pointer, pitch: int, stored: Pointer, whole: Pointer, steps: int,
    sums: Pointer, fetch: Pointer, pace: int,
) -> None:  # fmt: skip
    """The stretches of `left` are `pitch` words apart."""
    exact = simd.stack(np.float32, TILE_ROWS * PANEL)
    for first in range(0, steps, STRETCH // 2):
        count, lines = min(STRETCH // 2, steps - first), panels.lines_from(stored, first)
        if thin:
            tiles.squeezed_tile(INTEGER, rows, left, STRETCH_WORDS, stored, lines, count, exact)
        else:
            lines, ahead = whole + first * PANEL, fetch + 2 * first * pace
            tiles.multiply_tile(INTEGER, rows, left, STRETCH_WORDS, lines, count, exact, ahead, pace)
        for half in (0, LANES):
            column_units = panels.units_of(stored + half)
            for row in range(rows):
                at, unit = row * PANEL + half, as_floats(left[row * STRETCH_WORDS + STRETCH // 2])
                total = load(sums + at, LANES) if first else splat(0.0)
                store(sums + at, simd.fma(integers.load_sums(exact + at) * unit, column_units, total), LANES)
        left = left + pitch


@routine
def _panel_of(unit: int, blocks: Array, layout: Layout) -> tuple[Pointer, int]:
    block, panel = divmod(unit, layout.panels)
    entry = simd.longs_at(layout.entries) + (blocks[block, 0] * layout.panels + panel) * ENTRY_FIELDS
    return simd.words_at(entry[ADDRESS]), entry[STRAYS]


@routine
def _prefetch_result(panel: int, gated: int, row: Pointer) -> None:
    """A panel's results lie a whole row apart, which no processor foresees."""
    target = row + panel * (LANES if gated else PANEL)
    simd.prefetch(target + (LANES - 1))
    simd.prefetch(target + (PANEL - 1))


@routine
def _finish(sums: Pointer, panel: int, layout: Layout, target: Pointer) -> None:
    width = layout.width
    if layout.gated:
        gate, up = load(sums, LANES), load(sums + LANES, LANES)
        store(
            target + panel * LANES,
            gate / (arithmetic.exp(splat(0.0) - gate) + 1.0) * up,
            width - panel * LANES,
        )
        return
    for half in (0, LANES):
        column = panel * PANEL + half
        total = load(sums + half, LANES)
        if layout.bias:
            total = total + load(as_floats(simd.words_at(layout.bias)) + column, width - column)
        store(target + column, total, width - column)
