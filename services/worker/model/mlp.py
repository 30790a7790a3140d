"""The feed-forward half of a layer: one dense MLP, or routed experts."""

from collections.abc import Callable

import torch

from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.kernels.interface import A, ForwardBatch, Kernels
from fourstroke.worker.kernels.weights import MlpWeights, Weights
from fourstroke.worker.model.moe_dispatch import DispatchCombineExperts
from fourstroke.worker.model.routed_experts import ChoiceCollector

FeedForward = Callable[[A, ForwardBatch[A]], A]


def feed_forward(
    shard: ShardSpec, layer: int, weights: Weights, kernels: Kernels[A], dp_group: GroupCoordinator
) -> FeedForward[A]:
    """The MLP's output is this rank's part of a sum over the tensor-parallel ranks."""
    prefix, config = f"model.layers.{layer}.mlp", shard.own_config.experts
    if not (config and shard.config.has_experts[layer]):
        return _by_row(kernels.mlp(_read_mlp(weights, prefix)))
    bias_name, dispatched = f"{prefix}.gate.e_score_correction_bias", dp_group.world_size > 1
    shared = _read_mlp(weights, f"{prefix}.shared_experts") if config.shared_width else None
    experts = kernels.experts(
        config,
        gate=weights.matrix(f"{prefix}.gate"),
        bias=weights.vector(bias_name) if config.has_bias else torch.zeros(config.count),
        routed=lambda expert: _read_mlp(weights, f"{prefix}.experts.{expert}"),
        shared=None if dispatched else shared,
        held=shard.experts if dispatched or len(shard.experts) < config.count else None,
    )
    collects = shard.config.returns_experts and layer < shard.config.main_layers
    collector = ChoiceCollector(experts) if collects else None
    routed: Callable[[A], A] = collector or experts
    if dispatched:
        dispatch = DispatchCombineExperts(routed, kernels.mlp(shared) if shared else None, dp_group)
        return collector.around(dispatch, dispatch.first_own_row) if collector else dispatch
    return collector.around(_by_row(routed), lambda _: 0) if collector else _by_row(routed)


def _by_row(operator: Callable[[A], A]) -> FeedForward[A]:
    return lambda x, _: operator(x)


def _read_mlp(weights: Weights, prefix: str) -> MlpWeights:
    return MlpWeights(*(weights.matrix(f"{prefix}.{part}_proj") for part in MlpWeights._fields))
