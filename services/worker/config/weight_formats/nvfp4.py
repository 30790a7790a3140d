"""NVFP4: E2M1 codes, an E4M3 scale for each 16 of a row, and a float32 scale for the matrix."""

from dataclasses import dataclass
from typing import ClassVar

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

GROUP = 16


@dataclass(frozen=True)
class Nvfp4(WeightFormat):
    """As ModelOpt writes it."""

    gain_suffix: ClassVar[str] = "weight_scale_2"
    input_suffix: ClassVar[str] = "input_scale"  # only for kernels that round activations to four bits too

    @property
    def name(self) -> str:
        return "NVFP4"

    @property
    def code(self) -> Code:
        return Code.E2M1

    def block(self, shape: Shape) -> tuple[int, int]:
        return 1, GROUP

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        return {
            self.codes_suffix: TensorSpec(self.count_words(shape), ("U8",)),
            self.scales_suffix: TensorSpec(self.count_blocks(shape), ("F8_E4M3",)),
            self.gain_suffix: TensorSpec((), ("F32", *FLOATS)),
            self.input_suffix: TensorSpec((), ("F32", *FLOATS), is_read=False),
        }

    def read(self, read: SuffixReader, shape: Shape, cut: Cut) -> Encoded:
        return super().read(read, shape, cut)._replace(gain=read(self.gain_suffix).float())


class CompressedNvfp4(Nvfp4):
    """As compressed-tensors writes it: under other names, and with the matrix's scale inverted."""

    codes_suffix = "weight_packed"
    gain_suffix = "weight_global_scale"
    input_suffix = "input_global_scale"

    @classmethod
    def from_scheme(cls, weights: Fields) -> WeightFormat:
        weights.choice("group_size", GROUP)
        weights.choice("strategy", "tensor_group")
        weights.choice("symmetric", True)
        return cls()

    def read(self, read: SuffixReader, shape: Shape, cut: Cut) -> Encoded:
        encoded = super().read(read, shape, cut)
        return encoded._replace(gain=1 / encoded.gain)
