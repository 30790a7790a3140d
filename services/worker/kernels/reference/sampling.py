"""Gumbel-max sampling in its exponential form: the token with the best weight / random wait wins.

The waits are a hash of (keys, position, token), so a draw needs no generator state and repeats
after a restart, in any batch and under any set of kernels.
"""

import torch
from torch import Tensor

from fourstroke.worker.kernels.interface import SamplingMetadata

WORD = 0xFFFFFFFF
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35  # the finaliser of MurmurHash3
BELOW_ONE = 1 - 2**-24


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    temperature, top_k, top_p, min_p, keys, positions = metadata.on_host()
    tokens = logits.argmax(dim=1).int()
    for row in temperature.nonzero()[0].tolist():
        weights = ((logits[row] - logits[row].max()) / float(temperature[row])).exp()
        weights = truncate(weights, float(min_p[row]), int(top_k[row]), float(top_p[row]))
        first_key, second_key = keys[row].tolist()
        tokens[row] = (weights / waits(first_key, second_key, int(positions[row]), len(weights))).argmax()
    return tokens


def truncate(weights: Tensor, min_p: float, top_k: int, top_p: float) -> Tensor:
    """Zero the tokens that the limits bar, in this order. Equal weights stand or fall together."""
    weights = weights * (weights >= min_p)
    if 0 < top_k < len(weights):
        weights = weights * (weights >= weights.topk(top_k).values[-1])
    if 0 < top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.double().cumsum(0)
        weights = weights * (weights >= ranked[torch.searchsorted(mass, mass[-1] * top_p)])
    return weights


def waits(first_key: int, second_key: int, position: int, vocabulary: int) -> Tensor:
    """Exponentially distributed. Small waits decide the draw, so they get all 32 bits of the hash."""
    where = _mix(torch.tensor(position))
    noise = _mix(_mix(torch.arange(vocabulary) ^ _mix(where ^ first_key)) + _mix(where + second_key))
    return -torch.log1p(-((noise.float() + 0.5) * 2**-32).clamp(max=BELOW_ONE))


def _mix(words: Tensor) -> Tensor:
    words = words & WORD
    words = (words ^ words >> 16) * MIX_FIRST & WORD
    words = (words ^ words >> 13) * MIX_SECOND & WORD
    return words ^ words >> 16
