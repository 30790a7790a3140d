"""Temperature, min-p, top-k and top-p, written into logits. The sampling kernels only draw under them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fourstroke.v1.request_pb2 import Sampling
from fourstroke.worker.device.stream import Stream

_BYTES_PER_LOGIT = 48  # of weights, their ranking and its sums


def apply_sampling_limits(
    logits: Tensor, rules: Sequence[Sampling], drawn: Tensor, stream: Stream, budget: int
) -> None:
    """In place, with about `budget` bytes beside them. As in vLLM, a greedy row stays as it is."""
    vocabulary = logits.shape[1]
    limits = np.array([_read_limits(each, vocabulary) for each in rules], np.float64)
    on_device, at_once = stream.upload(limits), max(budget // (_BYTES_PER_LOGIT * vocabulary), 1)
    for first in range(0, len(logits), at_once):
        rows = slice(first, first + at_once)
        temperature, min_p, top_k, top_p = on_device[rows, :, None].unbind(1)
        if limits[rows, 1:].any():
            weights = (logits[rows] - logits[rows].amax(dim=1, keepdim=True)).div_(temperature.float()).exp_()
            least = min_p.float()
            if widest := int(limits[rows, 2].max()):
                least = _least_weight(weights, least, top_k.long(), top_p, widest)
            # A kernel rounds in its own way, so the token that it drew may lie just past the edge.
            least = torch.minimum(least, weights.gather(1, drawn[rows, None].long()))
            logits[rows].masked_fill_(weights < least, -torch.inf)
        logits[rows].div_(temperature.float())


def _read_limits(sampling: Sampling, vocabulary: int) -> tuple[float, float, int, float]:
    """Zero switches a limit off. top_k is also the number of weights that top_p needs ranked."""
    if not sampling.temperature:
        return 1, 0, 0, 0
    top_p = sampling.top_p if sampling.top_p < 1 else 0
    top_k = min(sampling.top_k or (vocabulary if top_p else 0), vocabulary)
    return sampling.temperature, sampling.min_p, top_k, top_p


def _least_weight(weights: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, widest: int) -> Tensor:
    """[rows, 1]: the lowest weight that `reference.sampling.truncate` keeps."""
    ranked = weights.topk(widest, dim=1).values
    least = torch.maximum(min_p, ranked.gather(1, (top_k - 1).clamp_(min=0)) * (top_k > 0))
    mass = (weights * (weights >= least)).sum(dim=1, keepdim=True, dtype=torch.float64)
    edge = (ranked.cumsum(dim=1, dtype=torch.float64) < mass * top_p).sum(dim=1, keepdim=True)
    return torch.maximum(least, ranked.gather(1, edge.clamp_(max=widest - 1)) * (top_p > 0))
