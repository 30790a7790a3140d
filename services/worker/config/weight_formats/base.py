"""What every quantised format has in common: a matrix is (level of a code - zero point) * scale * gain."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from fourstroke.worker.config.weight_formats.codes import Code
from fourstroke.worker.config.weight_formats.packing import Packing, fits_a_tile

Shape = tuple[int, ...]
Cut = tuple[range, ...]

FLOATS = ("BF16", "F16", "F32")
TYPE_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8}


class TensorSpec(NamedTuple):
    shape: Shape
    dtypes: tuple[str, ...]  # as safetensors names them, the usual one first
    is_read: bool = True  # if not, it may also be absent

    @property
    def usual_bytes(self) -> int:
        return math.prod(self.shape) * TYPE_BYTES[self.dtypes[0]]

    def has_shape(self, shape: list[int]) -> bool:
        """Tools store a scalar with one dimension or with none."""
        return tuple(shape) == self.shape or {tuple(shape), self.shape} == {(), (1,)}


class SuffixReader(Protocol):
    def __call__(self, suffix: str, cut: Cut | None = None, /) -> Any:
        """Reads one of a matrix's tensors, or a slice of it, as a tensor of torch."""


class Encoded(NamedTuple):
    """A slice of a matrix, as tensors of torch."""

    words: Any  # each row's codes, lowest bits first
    scales: Any  # one for each block
    block: tuple[int, int]
    zero_points: Any = None  # one for each block, where the code's own does not apply
    gain: Any = None  # of the whole matrix


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A format names its tensors by what follows the module's name."""

    codes_suffix: ClassVar[str] = "weight"
    scales_suffix: ClassVar[str] = "weight_scale"
    word_bits: ClassVar[int] = 8  # of one element of the tensor of codes

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def code(self) -> Code: ...

    @property
    def has_zero_points(self) -> bool:
        return False

    @abstractmethod
    def block(self, shape: Shape) -> tuple[int, int]:
        """The rows and columns under one stored scale."""

    @abstractmethod
    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        """What a checkpoint stores for a matrix of this shape."""

    def read(self, read: SuffixReader, shape: Shape, cut: Cut) -> Encoded:
        """Reads a slice that is made of `whole_words`, and nothing of the rest."""
        (rows, columns), per_word = cut, self.word_bits // self.code.bits
        words = read(self.codes_suffix, (rows, range(columns.start // per_word, columns.stop // per_word)))
        scales = read(self.scales_suffix, self.blocks_under(shape, cut))
        return Encoded(words, self.for_slice(scales, shape, cut), self.slice_block(shape, cut))

    def whole_words(self, cut: Cut) -> Cut:
        """The least slice around `cut` that splits no word."""
        (rows, columns), per_word = cut, self.word_bits // self.code.bits
        return rows, range(columns.start // per_word * per_word, -(-columns.stop // per_word) * per_word)

    def slice_block(self, shape: Shape, cut: Cut) -> tuple[int, int]:
        """A slice that cuts through blocks gets smaller ones, which repeat their scales."""
        rows, columns = (
            step if run == range(size) else math.gcd(step, run.start, run.stop)
            for run, size, step in zip(cut, shape, self.block(shape), strict=True)
        )
        return rows, columns

    def blocks_under(self, shape: Shape, cut: Cut) -> Cut:
        return tuple(
            range(run.start // step, -(-min(run.stop, size) // step))
            for run, size, step in zip(cut, shape, self.block(shape), strict=True)
        )

    def for_slice(self, values: Any, shape: Shape, cut: Cut) -> Any:
        """From a value for each of the `blocks_under` a slice to one for each of the slice's own blocks."""
        own, stored = self.slice_block(shape, cut), self.block(shape)
        for axis, (run, size) in enumerate(zip(cut, shape, strict=True)):
            if own[axis] != stored[axis]:
                first = run.start // stored[axis]
                blocks = [min(start, size - 1) // stored[axis] - first for start in run[:: own[axis]]]
                values = values[:, blocks] if axis else values[blocks]
        return values

    def gpu_bytes(self, shape: Shape, cut: Cut, value_bytes: int) -> int | None:
        """What a slice takes on a GPU, or None if no kernel takes its blocks and it is widened at load."""
        (rows, columns), block = map(len, cut), self.slice_block(shape, cut)
        if not self.code.is_packed:
            scales = -(-rows // block[0]) * -(-columns // block[1])
            return rows * columns + 4 * scales if fits_a_tile(block[1]) else None
        packing = Packing.of(self.code, columns, block[1], self.has_zero_points, value_bytes)
        return 4 * rows * (packing.words + packing.table_rows) if packing else None

    def count_blocks(self, shape: Shape) -> Shape:
        return tuple(map(len, self.blocks_under(shape, tuple(map(range, shape)))))

    def count_words(self, shape: Shape) -> Shape:
        return shape[0], -(-shape[1] * self.code.bits // self.word_bits)
