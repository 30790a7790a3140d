"""Gated MLPs, and routing among them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.kernels.weights import MlpWeights

Mlp = Callable[[Tensor], Tensor]


class ReferenceMlp:
    def __init__(self, weights: MlpWeights, dtype: torch.dtype) -> None:
        self.gate_up = weights.gate.above(weights.up).dense().to(dtype)
        self.down = weights.down.dense().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = functional.linear(x, self.gate_up).chunk(2, dim=1)
        return functional.linear(functional.silu(gate) * up, self.down)


class ReferenceExperts:
    def __init__(
        self,
        config: ExpertsConfig,
        gate: Tensor,
        bias: Tensor,
        experts: Mapping[int, Mlp],
        shared: Mlp | None,
    ) -> None:
        self.config = config
        self.gate, self.bias = gate.float(), bias.float()  # BF16 logits would choose other experts
        self.experts = experts
        self.shared = shared

    def __call__(self, x: Tensor, choices: list[Tensor] | None = None) -> Tensor:
        chosen, weights = route(functional.linear(x.float(), self.gate), self.bias, self.config)
        if choices is not None:
            choices.append(chosen.int())
        total = self.shared(x).float() if self.shared else torch.zeros(x.shape)
        for expert in filter(self.experts.__contains__, chosen.unique().tolist()):
            rows, ranks = torch.where(chosen == expert)
            total[rows] += self.experts[expert](x[rows]) * weights[rows, ranks, None]
        return total.to(x.dtype)


def route(logits: Tensor, bias: Tensor, config: ExpertsConfig) -> tuple[Tensor, Tensor]:
    """Experts [rows, chosen], best first, and their weights. The bias sways the choice only."""
    scores = logits.softmax(dim=1) if config.softmax else logits.sigmoid()
    merit = (scores + bias).unflatten(1, (config.groups, -1))
    group_merit = merit.topk(min(config.group_judges, merit.shape[2]), dim=2).values.sum(dim=2)
    losers = _ranked(group_merit)[:, config.chosen_groups :]
    merit[torch.arange(len(merit))[:, None], losers] = -torch.inf
    chosen = _ranked(merit.flatten(1))[:, : config.chosen]
    weights = scores.gather(1, chosen)
    if config.normalise:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return chosen, weights * config.scale


def _ranked(merit: Tensor) -> Tensor:
    return merit.argsort(dim=1, descending=True, stable=True)
