"""SmolLM2-135M's dimensions, and enough of its forward pass to see what each layer reads."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.kernels.reference.basics import cos_sin_at, rotate

LAYERS, HIDDEN, MLP_WIDTH = 30, 576, 1536
HEADS, GROUPS, HEAD_DIM = 9, 3, 64  # head h reads the keys and values of group h // 3
ROPE_THETA, NORM_EPS = 100_000, 1e-5

CONFIG = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP_WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS,
    "rope_theta": ROPE_THETA,
    "rms_norm_eps": NORM_EPS,
    "tie_word_embeddings": True,
}

Layer = Mapping[str, Tensor]  # one layer's float32 weights, by module


def attention_input(layer: Layer, residual: Tensor) -> Tensor:
    return functional.rms_norm(residual, [HIDDEN], layer["input_layernorm"], NORM_EPS)


def run_layer(layer: Layer, residual: Tensor) -> Tensor:
    """`residual` is [tokens, HIDDEN], for one text from its start."""
    x = attention_input(layer, residual)
    queries, keys, values = (
        functional.linear(x, layer[f"self_attn.{part}_proj"]).unflatten(1, (-1, HEAD_DIM)) for part in "qkv"
    )
    cos_sin = cos_sin_at(torch.arange(len(x)), ROPE_THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM), 1.0)
    queries, keys = (rotate(heads, cos_sin, interleaved=False) for heads in (queries, keys))
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1), keys.transpose(0, 1), values.transpose(0, 1), is_causal=True, enable_gqa=True
    )
    residual = residual + functional.linear(mixed.transpose(0, 1).flatten(1), layer["self_attn.o_proj"])

    x = functional.rms_norm(residual, [HIDDEN], layer["post_attention_layernorm"], NORM_EPS)
    gate, up = (functional.linear(x, layer[f"mlp.{part}_proj"]) for part in ("gate", "up"))
    return residual + functional.linear(functional.silu(gate) * up, layer["mlp.down_proj"])
