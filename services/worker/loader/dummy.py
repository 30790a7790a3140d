"""`--load-format dummy`: random weights, made on the device from the config alone."""

import zlib

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.config.formats import FP8_MAX
from fourstroke.worker.config.held_weights import HeldWeights
from fourstroke.worker.config.shard_spec import ShardSpec, TensorSlice
from fourstroke.worker.config.tensors import Shapes
from fourstroke.worker.config.weight_formats.codes import Code
from fourstroke.worker.kernels.weights import Weight

CODE_SPREAD = 64.0  # the standard deviation of FP8 codes
# Layers add little to the residual stream, so tokens stay distinct and choose the experts evenly.
OUTPUT_GAIN = 0.1


class DummyWeights:
    """BF16, or the format that the config states for a matrix. A slice is the same on every rank."""

    def __init__(self, shard: ShardSpec, shapes: Shapes, place: torch.device) -> None:
        self._shard = shard
        self._shapes = shapes
        self._place = place
        self._held = HeldWeights(shard.config)
        self._generator = None if place.type == "meta" else torch.Generator(place)

    def vector(self, name: str) -> Tensor:
        if len(self._shapes[name]) == 1:
            return torch.full((len(self.cut(name)[0]),), 0.0 if name.endswith("bias") else 1.0, device="cpu")
        return self._noise(name, self._spread(name))

    def matrix(self, module: str) -> Weight:
        name, held = f"{module}.weight", self._held.gpu_format(module)
        if held is None or held.whole_words(cut := self.cut(name)) != cut:
            return Weight(self.vector(name))
        code, (rows, columns), spread = held.code, map(len, cut), self._spread(name)
        block = held.slice_block(self._shapes[name], cut)
        ones = torch.ones(-(-rows // block[0]), -(-columns // block[1]), device=self._place)
        if not code.is_packed:
            codes = self._noise(name, CODE_SPREAD).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
            return Weight(codes, ones * (spread / CODE_SPREAD), block)
        codes = torch.empty(rows, columns * code.bits // 8, dtype=torch.uint8, device=self._place)
        if self._generator:
            codes.random_(generator=self._seeded(self._generator, name))
        zero_points = (
            torch.full_like(ones, code.zero_point, dtype=torch.uint8) if held.has_zero_points else None
        )
        gains = torch.full((rows,), spread / float(np.std(code.levels)), device=self._place)
        scales = ones.to(torch.float8_e4m3fn) if code is Code.E2M1 else ones
        return Weight(codes, scales, block, code, zero_points, gains)

    def cut(self, name: str) -> TensorSlice:
        cut = self._shard.cut(name, self._shapes[name])
        assert cut is not None, f"{name} belongs to other ranks."
        return cut

    def _spread(self, name: str) -> float:
        if "embed_tokens" in name:
            return 1.0
        gain = OUTPUT_GAIN if name.endswith(("o_proj.weight", "down_proj.weight")) else 1.0
        return float(gain * self._shapes[name][1] ** -0.5)

    def _noise(self, name: str, spread: float) -> Tensor:
        cut = self.cut(name)
        values = torch.empty(*map(len, cut), dtype=torch.bfloat16, device=self._place)
        if self._generator is None:
            return values
        return values.normal_(0, spread, generator=self._seeded(self._generator, name))

    def _seeded(self, generator: torch.Generator, name: str) -> torch.Generator:
        return generator.manual_seed(zlib.crc32(f"{name}{self.cut(name)}".encode()))
