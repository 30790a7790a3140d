"""The feed-forward half of a layer: one dense MLP, or routed experts."""

from collections.abc import Callable

import torch

from fourstroke.worker.kernels.interface import A, Kernels
from fourstroke.worker.models.config import ModelConfig
from fourstroke.worker.weights import MlpWeights, Weights


def feed_forward(config: ModelConfig, layer: int, weights: Weights, kernels: Kernels[A]) -> Callable[[A], A]:
    prefix = f"model.layers.{layer}.mlp"
    if not (config.experts and config.has_experts[layer]):
        return kernels.mlp(_read_mlp(weights, prefix))
    bias_name = f"{prefix}.gate.e_score_correction_bias"
    return kernels.experts(
        config.experts,
        gate=weights.matrix(f"{prefix}.gate"),
        bias=weights.vector(bias_name) if config.experts.has_bias else torch.zeros(config.experts.count),
        routed=lambda expert: _read_mlp(weights, f"{prefix}.experts.{expert}"),
        shared=_read_mlp(weights, f"{prefix}.shared_experts") if config.experts.shared_width else None,
    )


def _read_mlp(weights: Weights, prefix: str) -> MlpWeights:
    return MlpWeights(*(weights.matrix(f"{prefix}.{part}_proj") for part in MlpWeights._fields))
