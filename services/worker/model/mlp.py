"""The feed-forward half of a layer: one dense MLP, or routed experts."""

from collections.abc import Callable

import torch

from fourstroke.worker.config.shard_spec import Share
from fourstroke.worker.distributed.group_coordinator import Team
from fourstroke.worker.kernels.interface import A, Kernels, Rows
from fourstroke.worker.kernels.weights import MlpWeights, Weights
from fourstroke.worker.model.moe_dispatch import PooledExperts

FeedForward = Callable[[A, Rows[A]], A]


def feed_forward(
    share: Share, layer: int, weights: Weights, kernels: Kernels[A], pools: Team
) -> FeedForward[A]:
    """Its output is this rank's part of a sum over the tensor-parallel ranks."""
    prefix, config = f"model.layers.{layer}.mlp", share.own_config.experts
    if not (config and share.config.has_experts[layer]):
        return _by_row(kernels.mlp(_read_mlp(weights, prefix)))
    bias_name, pooled = f"{prefix}.gate.e_score_correction_bias", pools.size > 1
    shared = _read_mlp(weights, f"{prefix}.shared_experts") if config.shared_width else None
    experts = kernels.experts(
        config,
        gate=weights.matrix(f"{prefix}.gate"),
        bias=weights.vector(bias_name) if config.has_bias else torch.zeros(config.count),
        routed=lambda expert: _read_mlp(weights, f"{prefix}.experts.{expert}"),
        shared=None if pooled else shared,
        held=share.experts if pooled or len(share.experts) < config.count else None,
    )
    if pooled:
        return PooledExperts(experts, kernels.mlp(shared) if shared else None, pools)
    return _by_row(experts)


def _by_row(operator: Callable[[A], A]) -> FeedForward[A]:
    return lambda x, _: operator(x)


def _read_mlp(weights: Weights, prefix: str) -> MlpWeights:
    return MlpWeights(*(weights.matrix(f"{prefix}.{part}_proj") for part in MlpWeights._fields))
