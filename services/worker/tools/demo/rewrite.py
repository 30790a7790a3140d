"""One SmolLM2 layer as latent attention, an indexer and routed experts that compute the same function.

Every factor is a power of two, so BF16 stores the result exactly. Whatever is not set stays zero.
"""

import torch
from torch import Tensor

from fourstroke.worker.tools.demo import smol
from fourstroke.worker.tools.demo.smol import GROUPS, HEAD_DIM, HEADS, HIDDEN

Tensors = dict[str, Tensor]

ROPE_DIM = GROUPS * HEAD_DIM  # the one rotary key holds the keys of all groups
QUERY_RANK, LATENT_RANK = 640, 256
INDEX_HEADS, INDEX_DIM = 16, 256
EXPERTS, EXPERT_WIDTH, SHARED_EXPERTS = 8, 256, 5
# As the bias of a few spare dimensions it dominates a latent's RMS, which makes the norm a fixed scale.
BALLAST = 2.0**14
RIDGE = 1e-3

# Pair 3j + g has to turn as fast as pair j of the source.
_SLOWDOWNS = [smol.ROPE_THETA ** (-(pair % GROUPS) / (ROPE_DIM // 2)) for pair in range(ROPE_DIM // 2)]

CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "hidden_size": HIDDEN,
    "intermediate_size": smol.MLP_WIDTH,
    "rms_norm_eps": smol.NORM_EPS,
    "num_hidden_layers": smol.LAYERS,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 8192,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "attention_bias": True,
    "q_lora_rank": QUERY_RANK,
    "kv_lora_rank": LATENT_RANK,
    "qk_nope_head_dim": HEAD_DIM,
    "qk_rope_head_dim": ROPE_DIM,
    "v_head_dim": HEAD_DIM,
    "rope_interleave": True,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": smol.ROPE_THETA,
        "short_factor": _SLOWDOWNS,
        "long_factor": _SLOWDOWNS,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": 8192,
    },
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_DIM,
    "index_topk": 512,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "indexer_rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "n_shared_experts": SHARED_EXPERTS,
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.0,
}


def norms(layer: smol.Layer) -> Tensors:
    return {f"{name}.weight": layer[name] for name in ("input_layernorm", "post_attention_layernorm")}


def attention(layer: smol.Layer) -> Tensors:
    query_down, query_bias, query_norm = _latent(layer["self_attn.q_proj"], QUERY_RANK, spare=10)
    latent_down, latent_bias, latent_norm = _latent(layer["self_attn.v_proj"], LATENT_RANK, spare=1)
    query_up = torch.cat([torch.zeros(HEADS, HEAD_DIM, QUERY_RANK), _rotary_queries()], dim=1)
    latent_up = torch.zeros(HEADS, 2 * HEAD_DIM, LATENT_RANK)
    for head in range(HEADS):
        latent_up[head, HEAD_DIM:] = torch.eye(LATENT_RANK).split(HEAD_DIM)[_group_of(head)]
    return {
        "self_attn.q_a_proj.weight": query_down,
        "self_attn.q_a_proj.bias": query_bias,
        "self_attn.q_a_layernorm.weight": query_norm,
        "self_attn.q_b_proj.weight": query_up.flatten(0, 1),
        "self_attn.kv_a_proj_with_mqa.weight": torch.cat([latent_down, _rotary_keys(layer)]),
        "self_attn.kv_a_proj_with_mqa.bias": _padded(latent_bias, LATENT_RANK + ROPE_DIM),
        "self_attn.kv_a_layernorm.weight": latent_norm,
        "self_attn.kv_b_proj.weight": latent_up.flatten(0, 1),
        "self_attn.o_proj.weight": layer["self_attn.o_proj"],
        "self_attn.o_proj.bias": torch.zeros(HIDDEN),
    }


def indexer(layer: smol.Layer, inputs: Tensor) -> Tensors:
    """It scores with the layer's own attention logits. `inputs` are what the layer reads of some prose."""
    queries = torch.zeros(INDEX_HEADS, INDEX_DIM, QUERY_RANK)
    queries[:HEADS, :ROPE_DIM] = _rotary_queries()
    # Keys with a mean of zero and a variance far below epsilon pass a LayerNorm linearly.
    keys = _rotary_keys(layer) * 2**-20
    keys = torch.cat([keys, -keys.sum(dim=0, keepdim=True)])
    return {
        "self_attn.indexer.wq_b.weight": queries.flatten(0, 1),
        "self_attn.indexer.wk.weight": _padded(keys, INDEX_DIM),
        "self_attn.indexer.k_norm.weight": _padded(torch.full([ROPE_DIM], 2.0**10), INDEX_DIM),
        "self_attn.indexer.k_norm.bias": torch.zeros(INDEX_DIM),
        "self_attn.indexer.weights_proj.weight": _padded(_fit_ones(inputs).expand(HEADS, -1), INDEX_HEADS),
    }


def dense_mlp(layer: smol.Layer) -> Tensors:
    return _mlp("mlp", layer, torch.arange(smol.MLP_WIDTH))


def experts(layer: smol.Layer, generator: torch.Generator) -> Tensors:
    """Every routed expert is the MLP's last channels, each in an order of its own."""
    shared_width = SHARED_EXPERTS * EXPERT_WIDTH
    tensors = _mlp("mlp.shared_experts", layer, torch.arange(shared_width))
    for expert in range(EXPERTS):
        channels = shared_width + torch.randperm(EXPERT_WIDTH, generator=generator)
        tensors |= _mlp(f"mlp.experts.{expert}", layer, channels, gain=0.5)  # undoes routed_scaling_factor
    tensors["mlp.gate.weight"] = torch.randn(EXPERTS, HIDDEN, generator=generator) * 0.05
    tensors["mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    return tensors


def _mlp(prefix: str, layer: smol.Layer, channels: Tensor, gain: float = 1.0) -> Tensors:
    return {
        f"{prefix}.gate_proj.weight": layer["mlp.gate_proj"][channels],
        f"{prefix}.up_proj.weight": layer["mlp.up_proj"][channels],
        f"{prefix}.down_proj.weight": layer["mlp.down_proj"][:, channels] * gain,
    }


def _latent(payload: Tensor, rank: int, spare: int) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, bias and norm weight of a latent that carries `payload` through its norm unchanged."""
    bias = torch.zeros(rank)
    bias[len(payload) : len(payload) + spare] = BALLAST
    rms = BALLAST * (spare / rank) ** 0.5
    return _padded(payload, rank), bias, _padded(torch.full([len(payload)], rms), rank)


def _group_of(head: int) -> int:
    return head // (HEADS // GROUPS)


def _into_slots(groups: Tensor) -> Tensor:
    """[GROUPS * HEAD_DIM, ...] rows, such that interleaved pair 3j + g is (j, j + 32) of group g."""
    return groups.reshape(GROUPS, 2, HEAD_DIM // 2, -1).permute(2, 0, 1, 3).flatten(0, 2)


def _rotary_keys(layer: smol.Layer) -> Tensor:
    return _into_slots(layer["self_attn.k_proj"])


def _rotary_queries() -> Tensor:
    """[HEADS, ROPE_DIM, QUERY_RANK]. Doubled, because the softmax scale falls from 1/8 to 1/16."""
    copies = torch.zeros(HEADS, GROUPS, HEAD_DIM, QUERY_RANK)
    for head in range(HEADS):
        copies[head, _group_of(head)] = 2 * torch.eye(QUERY_RANK).split(HEAD_DIM)[head]
    return torch.stack([_into_slots(head) for head in copies])


def _fit_ones(inputs: Tensor) -> Tensor:
    """The projection for head weights has no bias, so a ridge regression makes it give about 1."""
    inputs = inputs.double()
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE * gram.diagonal().mean())
    fitted: Tensor = torch.linalg.solve(gram, inputs.sum(dim=0))
    return fitted.float()


def _padded(rows: Tensor, length: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])
