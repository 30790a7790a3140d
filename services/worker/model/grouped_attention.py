"""Grouped-query attention over the whole history, as in Llama and Qwen."""

from functools import reduce
from typing import Generic

import torch

from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.kernels.interface import A, ForwardBatch, Kernels
from fourstroke.worker.kernels.weights import Weight, Weights
from fourstroke.worker.model.attention import LayerCache


class GroupedAttentionLayer(Generic[A]):
    def __init__(self, shard: ShardSpec, layer: int, weights: Weights, kernels: Kernels[A]) -> None:
        config = shard.own_config
        prefix, dims = f"model.layers.{layer}.self_attn", config.attention
        assert isinstance(dims, GroupedConfig)
        modules = [f"{prefix}.{part}_proj" for part in "qkv"]
        bias = torch.cat([weights.vector(f"{module}.bias") for module in modules]) if dims.has_bias else None
        self.project = kernels.linear(reduce(Weight.above, map(weights.matrix, modules)), bias)
        norms = None
        if dims.has_norms:
            norms = torch.stack([weights.vector(f"{prefix}.{part}_norm.weight") for part in "qk"])
        self.attention = kernels.grouped_attention(dims, norms, config.norm_eps)
        biased = dims.has_out_bias and shard.adds_output_bias
        out_bias = weights.vector(f"{prefix}.o_proj.bias") if biased else None
        self.out = kernels.linear(weights.matrix(f"{prefix}.o_proj"), out_bias)

    def __call__(
        self,
        x: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: LayerCache[A],
        rows: ForwardBatch[A],
        frozen: bool = False,
    ) -> tuple[A, A | None]:
        assert not frozen, "only a draft layer is ever frozen, and this family has none"
        return self.out(self.attention(self.project(x), cos_sin, cache.latents, rows)), topk_indices
