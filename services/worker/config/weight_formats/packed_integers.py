"""The `pack-quantized` format of compressed-tensors: integers of 4 or 8 bits in 32-bit words."""

from dataclasses import dataclass

from fourstroke.worker.config.fields import Fields
from fourstroke.worker.config.weight_formats.base import (
    FLOATS,
    Cut,
    Encoded,
    Shape,
    SuffixReader,
    TensorSpec,
    WeightFormat,
)
from fourstroke.worker.config.weight_formats.codes import Code

ZERO_POINTS = "weight_zero_point"  # packed down the rows, where codes are packed along them


@dataclass(frozen=True)
class PackedIntegers(WeightFormat):
    codes_suffix = "weight_packed"
    word_bits = 32

    bits: int
    group: int | None  # inputs under one scale; None is the whole row
    symmetric: bool

    @classmethod
    def from_scheme(cls, weights: Fields) -> WeightFormat:
        grouped = weights.choice("strategy", "group", "channel") == "group"
        group = weights.count("group_size") if grouped else None
        return cls(weights.count("num_bits"), group, weights.flag("symmetric", True))

    @property
    def name(self) -> str:
        scaled = f"in groups of {self.group}" if self.group else "by channel"
        return f"INT{self.bits} {scaled}{'' if self.symmetric else ' with zero points'}"

    @property
    def code(self) -> Code:
        return Code.UINT4 if self.bits == 4 else Code.UINT8

    @property
    def has_zero_points(self) -> bool:
        return not self.symmetric

    def block(self, shape: Shape) -> tuple[int, int]:
        return 1, self.group or shape[1]

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        rows, groups = self.count_blocks(shape)
        zero_points = {ZERO_POINTS: TensorSpec((-(-rows * self.bits // self.word_bits), groups), ("I32",))}
        return {
            self.codes_suffix: TensorSpec(self.count_words(shape), ("I32",)),
            self.scales_suffix: TensorSpec((rows, groups), FLOATS),
            "weight_shape": TensorSpec((2,), ("I64", "I32"), is_read=False),
            **({} if self.symmetric else zero_points),
        }

    def read(self, read: SuffixReader, shape: Shape, cut: Cut) -> Encoded:
        encoded = super().read(read, shape, cut)
        if self.symmetric:
            return encoded
        (rows, groups), per_word = self.blocks_under(shape, cut), self.word_bits // self.bits
        words = read(ZERO_POINTS, (range(rows.start // per_word, -(-rows.stop // per_word)), groups))
        shifts = words.new_tensor(range(0, self.word_bits, self.bits))
        fields = (words[:, None] >> shifts[:, None] & (1 << self.bits) - 1).flatten(0, 1)
        own = fields[rows.start % per_word :][: len(rows)].byte()
        return encoded._replace(zero_points=self.for_slice(own, shape, cut))
