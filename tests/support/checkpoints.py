"""Small random checkpoints, of GLM-5.2's architecture unless a config says otherwise."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fourstroke.worker.config.architectures import find_architecture
from tests.support.chat_files import VOCAB_SIZE, write_chat_files

CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,  # as in GLM-5.2, the last ids have no text
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "hidden_size": 64,
    "intermediate_size": 96,
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
    "index_n_heads": 16,  # with fewer, many scores are exactly zero and tie
    "index_head_dim": 32,
    "index_topk": 32,
    "index_topk_freq": 2,
    "index_skip_topk_offset": 1,
    "indexer_rope_interleave": True,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}


def write_checkpoint(folder, seed=0, **config_overrides) -> Path:
    """Overrides are fields of config.json; `dtype` also sets the type that weights are stored in."""
    config = CONFIG | config_overrides
    return write_model(folder, config | {"num_key_value_heads": config["num_attention_heads"]}, seed)


def write_model(folder, config, seed=0) -> Path:
    """Of any architecture, from its whole config."""
    folder, architecture = Path(folder), find_architecture(config)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_chat_files(folder)
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, config["dtype"])
    tensors = {
        name: _random_tensor(name, shape, generator).to(torch.float32 if "e_score" in name else dtype)
        for name, shape in architecture.tensors(architecture.read_config(config)).items()
    }
    write_tensors(folder, tensors)
    return folder


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_config(folder, **fields):
    """Change config.json and leave the weights as they are."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def random_tokens(seed, count):
    """Ids of single bytes, so none of them ends a request."""
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def _random_tensor(name, shape, generator):
    """Every part of a layer adds about as much as the residual holds, so a mistake in any of them shows."""
    values = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        return values * 0.1
    if len(shape) == 1:
        return 1 + values * 0.1
    return values if "embed_tokens" in name else values * shape[1] ** -0.5
