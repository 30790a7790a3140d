"""The registry of architectures. Importing it loads no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fourstroke.worker.config import dense, relatives
from fourstroke.worker.config.fields import UnsupportedCheckpoint
from fourstroke.worker.config.model import ModelConfig, read_glm_config
from fourstroke.worker.config.tensors import Shapes, glm_tensors


@dataclass(frozen=True)
class Architecture:
    read_config: Callable[[Mapping[str, Any]], ModelConfig]
    model_types: tuple[str, ...]  # its own, then those of models that borrow it
    tensors: Callable[[ModelConfig], Shapes] = glm_tensors


ARCHITECTURES = {
    "GlmMoeDsaForCausalLM": Architecture(read_glm_config, ("glm_moe_dsa",)),
    "Glm4MoeLiteForCausalLM": Architecture(relatives.read_glm_4_moe_lite, ("glm4_moe_lite",)),
    "DeepseekV32ForCausalLM": Architecture(relatives.read_deepseek_v32, ("deepseek_v32", "deepseek_v3")),
    "DeepseekV3ForCausalLM": Architecture(relatives.read_deepseek_v3, ("deepseek_v3", "kimi_k2")),
    "DeepseekV2ForCausalLM": Architecture(relatives.read_deepseek_v2, ("deepseek_v2",)),
    "LlamaForCausalLM": Architecture(dense.read_llama, ("llama", "mistral")),
    "Qwen2ForCausalLM": Architecture(dense.read_qwen2, ("qwen2",)),
    "Qwen3ForCausalLM": Architecture(dense.read_qwen3, ("qwen3",)),
}


def find_architecture(raw_config: Mapping[str, Any]) -> Architecture:
    names = raw_config.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UnsupportedCheckpoint(f"config.json needs architectures, a list of names; found {names!r}.")
    kind = raw_config.get("model_type")
    for name in names or [name for name, known in ARCHITECTURES.items() if known.model_types[0] == kind]:
        if architecture := ARCHITECTURES.get(name.removeprefix("FSDP")):  # sharded training renames the class
            if kind not in (None, *architecture.model_types):
                # transformers goes by the type, and vLLM by the architecture.
                raise UnsupportedCheckpoint(f"config.json has architectures {name} but model_type {kind!r}.")
            return architecture
    raise UnsupportedCheckpoint(
        f"Unsupported architecture: config.json names {', '.join(names) or 'none'}, "
        f"and fourstroke runs {', '.join(ARCHITECTURES)}."
    )
