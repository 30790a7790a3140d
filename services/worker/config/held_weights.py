"""The form in which a rank will hold each matrix, as far as the config tells. Needs no torch."""

import math
import re

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.weight_formats.base import WeightFormat

# A GPU holds these widened, however they are stored.
_WIDENED = ("embed_tokens", "lm_head", "mlp.gate", "kv_b_proj", "eh_proj")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class HeldWeights:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._by_module: dict[str, WeightFormat | None] = {}

    def gpu_format(self, module: str) -> WeightFormat | None:
        """Matrices that the kernels join or stack are widened unless they all have one format."""
        quantization = self._config.quantization
        if module.endswith(_WIDENED) or not quantization.formats:
            return None
        if module not in self._by_module:
            joined = self._joined_with(module)
            first, *others = set(map(quantization.stated_format, joined))
            self._by_module |= dict.fromkeys(joined, None if others else first)
        return self._by_module[module]

    def bytes(
        self, shard: ShardSpec, name: str, shape: tuple[int, ...], formats: Formats, on_gpu: bool
    ) -> int:
        """Only a GPU keeps weights quantised."""
        if (cut := shard.cut(name, shape)) is None:
            return 0
        held = self.gpu_format(name.removesuffix(".weight")) if on_gpu and len(shape) == 2 else None
        quantised = held.gpu_bytes(shape, cut, formats.value_bytes) if held else None
        return quantised or math.prod(map(len, cut)) * formats.value_bytes

    def _joined_with(self, module: str) -> list[str]:
        attention, experts = self._config.attention, self._config.experts
        fused: list[tuple[str, ...]] = [("gate_proj", "up_proj")]
        if isinstance(attention, GroupedConfig):
            fused.append(("q_proj", "k_proj", "v_proj"))
        elif attention.query_rank:
            fused.append(("q_a_proj", "kv_a_proj_with_mqa"))
        parent, _, own = module.rpartition(".")
        parents = [parent]
        if experts and _EXPERT.search(parent):
            parents = [_EXPERT.sub(str(number), parent) for number in range(experts.count)]
        names = next((names for names in fused if own in names), (own,))
        return [f"{each}.{name}" for each in parents for name in names]
