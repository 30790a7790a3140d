"""What is sent, and when."""

import random
from dataclasses import dataclass
from itertools import accumulate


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

    def prompts(self, seed: int, ids: range) -> list[list[int]]:
        """They depend on the name too, so that no two workloads share a prefix."""
        generator = random.Random(f"{self.name}:{seed}")
        shared = [generator.choice(ids) for _ in range(self.shared_tokens)]
        return [
            shared + [generator.choice(ids) for _ in range(self.own_tokens)] for _ in range(self.requests)
        ]

    def arrivals(self, seed: int) -> list[float]:
        """Seconds from the start at which each request is due: a Poisson process, or all at once."""
        if self.request_rate is None:
            return [0.0] * self.requests
        generator = random.Random(seed)
        gaps = (generator.expovariate(self.request_rate) for _ in range(self.requests - 1))
        return list(accumulate(gaps, initial=0.0))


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
