"""Small configs of GLM-5.2's relatives, worded as the published ones are.

A field that has a default is left out wherever a small model allows it, so that each family's defaults
are compared with transformers' too.
"""

from tests.support.chat_files import VOCAB_SIZE
from tests.support.checkpoints import write_model

K = 16

_ANY = {
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_LATENT = _ANY | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 24,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 16,
}
_INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": K}
_YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def _family(architecture, model_type, *parts):
    config = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    for part in parts:
        config |= part
    return config


def _yarn(mscale):
    return {"rope_theta": 10000, "rope_scaling": _YARN | {"mscale": mscale, "mscale_all_dim": mscale}}


_ONE_DENSE = {"first_k_dense_replace": 1}
_GROUP_LIMITED = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}

RELATIVES = {
    "GLM-5.1": _family("GlmMoeDsa", "glm_moe_dsa", _LATENT, _INDEXER, _ONE_DENSE, {"rope_theta": 1e6}),
    "GLM-4.7-Flash": _family("Glm4MoeLite", "glm4_moe_lite", _LATENT, {"rope_scaling": None}),
    "DeepSeek-V3.2": _family("DeepseekV32", "deepseek_v32", _LATENT, _INDEXER, _ONE_DENSE, _yarn(1.0)),
    "DeepSeek-V3": _family("DeepseekV3", "deepseek_v3", _LATENT, _ONE_DENSE, _yarn(1.0)),
    "DeepSeek-V2": _family(
        "DeepseekV2", "deepseek_v2", _LATENT, _yarn(0.707), _GROUP_LIMITED, {"routed_scaling_factor": 4.0}
    ),
    "DeepSeek-V2-Lite": _family(
        "DeepseekV2", "deepseek_v2", _LATENT, _ONE_DENSE, _yarn(0.707), {"q_lora_rank": None}
    ),
    "Llama": _family("Llama", "llama", _ANY, {"tie_word_embeddings": True, "attention_bias": True}),
    "Llama-3": _family("Llama", "llama", _ANY, {"num_key_value_heads": 1, "rope_scaling": _LLAMA3}),
    "Qwen2": _family(
        "Qwen2", "qwen2", _ANY, {"num_key_value_heads": 2, "sliding_window": 8, "rope_scaling": _YARN}
    ),
    "Qwen3": _family("Qwen3", "qwen3", _ANY, {"num_attention_heads": 6, "num_key_value_heads": 2}),
}


def write_relative(folder, name, seed=0, **config_overrides):
    return write_model(folder, RELATIVES[name] | config_overrides, seed)
