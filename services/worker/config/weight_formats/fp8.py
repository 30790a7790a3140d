"""E4M3 codes with a scale for each block."""

from dataclasses import dataclass

from fourstroke.worker.config.fields import Fields
from fourstroke.worker.config.weight_formats.base import Shape, TensorSpec, WeightFormat
from fourstroke.worker.config.weight_formats.codes import Code


@dataclass(frozen=True)
class BlockFp8(WeightFormat):
    """As DeepSeek and Z.ai publish it."""

    scales_suffix = "weight_scale_inv"  # despite the name, codes are multiplied by it

    rows: int
    columns: int

    @classmethod
    def of(cls, stated: Fields, field: str) -> "BlockFp8":
        match stated.get(field):
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return cls(rows, columns)
        raise stated.needs(field, "the rows and columns under one FP8 scale")

    @property
    def name(self) -> str:
        return f"FP8 in blocks of {self.rows} x {self.columns}"

    @property
    def code(self) -> Code:
        return Code.E4M3

    def block(self, shape: Shape) -> tuple[int, int]:
        return self.rows, self.columns

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        return {
            self.codes_suffix: TensorSpec(shape, ("F8_E4M3",)),
            self.scales_suffix: TensorSpec(self.count_blocks(shape), ("F32", "BF16", "F16")),
        }


class CompressedBlockFp8(BlockFp8):
    """As compressed-tensors writes it."""

    scales_suffix = "weight_scale"

    @classmethod
    def from_scheme(cls, weights: Fields) -> WeightFormat:
        weights.choice("strategy", "block")
        weights.choice("symmetric", True)
        return cls.of(weights, "block_structure")
