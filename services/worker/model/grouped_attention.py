"""Grouped-query attention over the whole history, as in Llama and Qwen."""

from functools import reduce

import torch

from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.kernels.interface import A, GroupedBlock, Kernels, Norm
from fourstroke.worker.kernels.weights import Weight, Weights


def grouped_block(
    shard: ShardSpec, layer: int, weights: Weights, kernels: Kernels[A], norm: Norm[A]
) -> GroupedBlock[A]:
    config = shard.own_config
    prefix, dims = f"model.layers.{layer}.self_attn", config.attention
    assert isinstance(dims, GroupedConfig)
    modules = [f"{prefix}.{part}_proj" for part in "qkv"]
    bias = torch.cat([weights.vector(f"{module}.bias") for module in modules]) if dims.has_bias else None
    project = kernels.linear(reduce(Weight.above, map(weights.matrix, modules)), bias)
    norms = None
    if dims.has_norms:
        norms = torch.stack([weights.vector(f"{prefix}.{part}_norm.weight") for part in "qk"])
    attention = kernels.grouped_attention(dims, norms, config.norm_eps)
    biased = dims.has_out_bias and shard.adds_output_bias
    out_bias = weights.vector(f"{prefix}.o_proj.bias") if biased else None
    out = kernels.linear(weights.matrix(f"{prefix}.o_proj"), out_bias)
    return kernels.grouped_block(norm, project, attention, out)
