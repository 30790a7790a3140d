"""GLM-5.2's dimensions, as its config.json states them."""

import json

from fourstroke.worker.config.model import read_glm_config

STATED = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
GLM = read_glm_config(STATED)

# nvidia/GLM-5.2-NVFP4 quantises only the routed experts of the main layers.
NOT_NVFP4 = [
    "lm_head",
    "model.embed_tokens",
    "model.layers.0*",
    "model.layers.1.*",
    "model.layers.2.*",
    "model.layers.78*",
]
NOT_NVFP4 += [
    f"model.layers.{layer}.{part}*" for layer in range(3, 78) for part in ("self_attn", "mlp.shared_experts")
]
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": NOT_NVFP4}}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}


def compressed(weights_by_target):
    groups = {
        target: {"targets": [target], "weights": weights} for target, weights in weights_by_target.items()
    }
    stated = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    return {"quantization_config": stated}


def write_config(folder, **overrides):
    (folder / "config.json").write_text(json.dumps(STATED | overrides))
    return folder
