"""Rotary frequencies. They are computed in float32, as in training."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fourstroke.worker.config.fields import yarn_gain


def rotary_frequencies(rope: Mapping[str, Any], width: int) -> tuple[Tensor, float]:
    """Radians per position for each pair, and the gain on cosines and sines."""
    periods = rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if rope["rope_type"] == "default":
        return 1 / periods, 1.0
    factor, trained = rope["factor"], rope["original_max_position_embeddings"]
    if rope["rope_type"] == "linear":
        return 1 / periods / factor, 1.0
    if rope["rope_type"] == "llama3":
        slow, fast = rope["low_freq_factor"], rope["high_freq_factor"]  # turns within the trained length
        kept = ((trained / (2 * math.pi * periods) - slow) / (fast - slow)).clamp(0, 1)
        return (kept + (1 - kept) / factor) / periods, 1.0
    if rope["rope_type"] == "longrope":
        frequencies = 1 / (torch.tensor(rope["short_factor"], dtype=torch.float32) * periods)
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    else:
        kept = 1 - _yarn_ramp(rope, width)
        frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
        gain = yarn_gain(factor, 1)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, rope["mscale_all_dim"])
    return frequencies, rope.get("attention_factor", gain)


def _yarn_ramp(rope: Mapping[str, Any], width: int) -> Tensor:
    """0 for pairs that turn often within the trained length, 1 for those that hardly turn."""

    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return width / 2 * math.log(period, rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return ((torch.arange(width // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
