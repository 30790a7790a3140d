"""What is sent, and when."""

import random
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

FEWEST_OUTPUT_TOKENS = 16  # of a scaled conversation's turn, so that it still shows a pace
TURNS = 12  # of a whole conversation


@dataclass(frozen=True)
class BenchWorkload:
    name: str
    concurrency: int
    requests: int
    own_tokens: int  # of each prompt, after the shared ones
    output_tokens: int
    shared_tokens: int = 0  # the prefix that all prompts have in common
    request_rate: float | None = None  # mean arrivals per second; None: whenever a place is free

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens

    @property
    def all_prompt_tokens(self) -> int:
        return self.requests * self.prompt_tokens

    def prompts(self, seed: int, ids: range) -> list[list[int]]:
        """They depend on the name too, so that no two workloads share a prefix."""
        generator = random.Random(f"{self.name}:{seed}")
        shared = [generator.choice(ids) for _ in range(self.shared_tokens)]
        return [
            shared + [generator.choice(ids) for _ in range(self.own_tokens)] for _ in range(self.requests)
        ]

    def exchanges(self, seed: int, ids: range) -> list[Iterable[list[int]]]:
        """The prompts of each exchange are sent one after another, and exchanges run side by side."""
        return [[prompt] for prompt in self.prompts(seed, ids)]

    def arrivals(self, seed: int) -> list[float]:
        """Seconds from the start at which each request is due: a Poisson process, or all at once."""
        if self.request_rate is None:
            return [0.0] * self.requests
        generator = random.Random(seed)
        gaps = (generator.expovariate(self.request_rate) for _ in range(self.requests - 1))
        return list(accumulate(gaps, initial=0.0))


@dataclass(frozen=True)
class Conversations:
    """Each turn's prompt extends the one before it, from 0.8 to 1.2 times the mean.

    Only as many tokens as the last prompt has are ever new, so twelve turns make 90% cache hits.
    """

    name: str = "conversations"
    conversations: int = 8
    concurrency: int = 8  # if it is less, the conversations take turns
    turns: int = TURNS  # the first ones, if fewer
    prompt_tokens: int = 65536  # the mean of a whole conversation
    output_tokens: int = 400

    @property
    def requests(self) -> int:
        return self.conversations * self.turns

    @property
    def all_prompt_tokens(self) -> int:
        return self.conversations * sum(self._lengths()[: self.turns])

    def scaled(self, scale: float) -> "Conversations":
        prompt, output = round(self.prompt_tokens * scale), round(self.output_tokens * scale)
        return replace(self, prompt_tokens=prompt, output_tokens=max(output, FEWEST_OUTPUT_TOKENS))

    def exchanges(self, seed: int, ids: range) -> list[Iterable[list[int]]]:
        """Random tokens stand for the answers too, as if a template had rewritten them."""
        generator, lengths = random.Random(f"{self.name}:{seed}"), self._lengths()

        def prompts(log: "array[int]") -> Iterator[list[int]]:
            return (log[:length].tolist() for length in lengths[: self.turns])

        return [prompts(array("q", generator.choices(ids, k=lengths[-1]))) for _ in range(self.conversations)]

    def arrivals(self, seed: int) -> list[float]:
        return [0.0] * self.conversations

    def _lengths(self) -> list[int]:
        return [round(self.prompt_tokens * (0.8 + 0.4 * turn / (TURNS - 1))) for turn in range(TURNS)]


AnyWorkload = BenchWorkload | Conversations

WARM_UP = BenchWorkload("warm-up", concurrency=1, requests=1, own_tokens=64, output_tokens=8)
STANDARD = {
    workload.name: workload
    for workload in (
        BenchWorkload("single", concurrency=1, requests=3, own_tokens=128, output_tokens=128),
        BenchWorkload("batch", concurrency=16, requests=16, own_tokens=128, output_tokens=128),
        BenchWorkload("prefill", concurrency=1, requests=2, own_tokens=2048, output_tokens=8),
        BenchWorkload(
            "agent", concurrency=4, requests=12, own_tokens=64, output_tokens=32, shared_tokens=1536
        ),
        BenchWorkload("long", concurrency=1, requests=1, own_tokens=6144, output_tokens=64),
    )
}
