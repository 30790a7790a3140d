"""GLM-5's latent-attention relatives. They differ from it only in what config.json may leave unsaid."""

from collections.abc import Mapping
from typing import Any

from fourstroke.worker.config.fields import Fields
from fourstroke.worker.config.model import ModelConfig, read_glm_config

_DEEPSEEK_V2 = {
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}
_DEEPSEEK_V3 = {"rms_norm_eps": 1e-6, "n_group": 8, "topk_group": 4}
_DEEPSEEK_V32 = _DEEPSEEK_V3 | {"index_topk": 2048, "indexer_rope_interleave": False}
_GLM_4_MOE_LITE = {"first_k_dense_replace": 1, "routed_scaling_factor": 1.8}
_NO_INDEXER = {"index_topk": None}


def read_deepseek_v2(raw: Mapping[str, Any]) -> ModelConfig:
    # DeepSeek's code and transformers disagree on what true would mean.
    Fields(raw).choice("norm_topk_prob", False)
    return read_glm_config(_DEEPSEEK_V2 | Fields(raw) | _NO_INDEXER)


def read_deepseek_v3(raw: Mapping[str, Any]) -> ModelConfig:
    # These two are true if absent, yet transformers reads null as false.
    nulls = {name: False for name in ("norm_topk_prob", "rope_interleave") if raw.get(name, True) is None}
    return read_glm_config(_DEEPSEEK_V3 | Fields(raw) | nulls | _NO_INDEXER)


def read_deepseek_v32(raw: Mapping[str, Any]) -> ModelConfig:
    return read_glm_config(_DEEPSEEK_V32 | Fields(raw))


def read_glm_4_moe_lite(raw: Mapping[str, Any]) -> ModelConfig:
    return read_glm_config(_GLM_4_MOE_LITE | Fields(raw) | _NO_INDEXER)
