"""`--load-format dummy`: random weights, made on the device from the config alone."""

import zlib

import torch
from torch import Tensor

from fourstroke.worker.config.formats import FP8_MAX
from fourstroke.worker.config.memory import held_in_fp8
from fourstroke.worker.config.shard_spec import ShardSpec, TensorSlice, scale_block
from fourstroke.worker.config.tensors import Shapes
from fourstroke.worker.kernels.weights import Weight

CODE_SPREAD = 64.0  # the standard deviation of FP8 codes
# Layers add little to the residual stream, so tokens stay distinct and choose the experts evenly.
OUTPUT_GAIN = 0.1


class DummyWeights:
    """BF16, or FP8 where the published checkpoints have it. A slice is the same on every rank."""

    def __init__(self, shard: ShardSpec, shapes: Shapes, place: torch.device) -> None:
        self._shard = shard
        self._shapes = shapes
        self._place = place
        self._generator = None if place.type == "meta" else torch.Generator(place)

    def vector(self, name: str) -> Tensor:
        if len(self._shapes[name]) == 1:
            return torch.full((len(self.cut(name)[0]),), 0.0 if name.endswith("bias") else 1.0, device="cpu")
        return self._noise(name, self._spread(name))

    def matrix(self, module: str) -> Weight:
        name, config = f"{module}.weight", self._shard.config
        if config.fp8_block is None or not held_in_fp8(config, module):
            return Weight(self.vector(name))
        block = scale_block(self.cut(name), self._shapes[name], config.fp8_block)
        codes = self._noise(name, CODE_SPREAD).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        blocks = [-(-size // step) for size, step in zip(codes.shape, block, strict=True)]
        return Weight(codes, torch.full(blocks, self._spread(name) / CODE_SPREAD, device=self._place), block)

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
        return values.normal_(
            0, spread, generator=self._generator.manual_seed(zlib.crc32(f"{name}{cut}".encode()))
        )
