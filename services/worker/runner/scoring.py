"""Log-probabilities, of the model's own distribution: before temperature, penalties and masks."""

from typing import NamedTuple

from torch import Tensor

from fourstroke.v1.request_pb2 import Score

LOWEST = -9999.0  # JSON has no infinity


class ScoreTable(NamedTuple):
    """One row for each token. Making it waits for no device; `to_messages` does."""

    logprobs: Tensor
    ranks: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor

    def to_messages(self) -> list[Score]:
        return [
            Score(logprob=logprob, rank=rank, top_tokens=top_tokens, top_logprobs=top_logprobs)
            for logprob, rank, top_tokens, top_logprobs in zip(*map(Tensor.tolist, self), strict=True)
        ]


def score(logprobs: Tensor, tokens: Tensor, alternatives: int, text_tokens: int) -> ScoreTable:
    """Score one token per row of `logprobs`. Alternatives come from the ids that have text."""
    own = logprobs.gather(1, tokens.long()[:, None])
    ranks = (logprobs > own).sum(dim=1) + 1
    top = logprobs[:, :text_tokens].topk(min(alternatives, text_tokens), dim=1)
    return ScoreTable(own[:, 0].clamp(min=LOWEST), ranks, top.indices, top.values.clamp(min=LOWEST))
