"""Log-probabilities, of the model's own distribution: before temperature, penalties and masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fourstroke.v1.request_pb2 import Score

LOWEST = -9999.0  # JSON has no infinity


def score(logprobs: Tensor, tokens: Sequence[int], alternatives: int, text_tokens: int) -> list[Score]:
    """Score one token per row of `logprobs`. Alternatives come from the ids that have text."""
    own = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
    ranks = (logprobs > own).sum(dim=1) + 1
    top = logprobs[:, :text_tokens].topk(min(alternatives, text_tokens), dim=1)
    columns = (own[:, 0].clamp(min=LOWEST), ranks, top.indices, top.values.clamp(min=LOWEST))
    return [
        Score(logprob=logprob, rank=rank, top_tokens=top_tokens, top_logprobs=top_logprobs)
        for logprob, rank, top_tokens, top_logprobs in zip(
            *(column.tolist() for column in columns), strict=True
        )
    ]
