"""--speculative-config, with vLLM's fields."""

import json
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

MOST_DRAFTS = 16
_METHODS = {
    "mtp": "mtp",
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "glm4_moe_lite_mtp": "mtp",
    "ngram": "ngram",
}
_LONGEST_LOOKUP = 64
_RANGES = "num_speculative_tokens_per_batch_size"


class BatchSizeRange(NamedTuple):
    first: int
    last: int
    drafts: int


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str  # mtp or ngram
    drafts: int
    shortest_match: int = 3  # for ngram: how many of the last tokens must have occurred before
    longest_match: int = 6
    ranges: tuple[BatchSizeRange, ...] = ()  # in rising order; without any, the scheduler chooses

    def drafts_per_batch_size(self, largest: int) -> list[int]:
        """From a batch of 1 on. As in vLLM, a size in no range has the drafts of the range before it."""
        return [
            min(next(each.drafts for each in reversed(self.ranges) if each.first <= size), self.drafts)
            for size in range(1, largest + 1 if self.ranges else 0)
        ]


def read_speculative_config(text: str) -> SpeculativeConfig:
    try:
        fields = {name: value for name, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError):
        raise ValueError('expected JSON such as {"method": "mtp", "num_speculative_tokens": 5}') from None

    def take(name: str, default: int, least: int, most: int) -> int:
        if type(value := fields.pop(name, default)) is not int or not least <= value <= most:
            raise ValueError(f"expected {name} to be a whole number from {least} to {most}")
        return value

    if (method := _METHODS.get(str(fields.pop("method", None)))) is None:
        raise ValueError("expected method to be mtp or ngram")
    config = SpeculativeConfig(
        method, take("num_speculative_tokens", 1 if method == "mtp" else 5, 1, MOST_DRAFTS)
    )
    if method == "ngram":
        shortest = fields.get("prompt_lookup_min")
        default = max(config.longest_match, shortest if type(shortest) is int else 0)
        longest = take("prompt_lookup_max", min(default, _LONGEST_LOOKUP), 1, _LONGEST_LOOKUP)
        shortest = take("prompt_lookup_min", min(config.shortest_match, longest), 1, longest)
        config = SpeculativeConfig(method, config.drafts, shortest, longest)
    if _RANGES in fields:
        config = replace(config, ranges=_read_ranges(fields.pop(_RANGES)))
    if fields:
        raise ValueError(f"expected no {', '.join(fields)} with the method {method}")
    return config


def _read_ranges(listed: object) -> tuple[BatchSizeRange, ...]:
    def is_range(entry: object) -> bool:
        return isinstance(entry, list) and [type(each) for each in entry] == [int] * 3 and min(entry) >= 0

    if not isinstance(listed, list) or not listed or not all(map(is_range, listed)):
        raise ValueError(
            f"expected {_RANGES} to list [first batch size, last batch size, drafts] in whole numbers, "
            "such as [[1, 8, 5], [9, 64, 1]]"
        )
    ranges = sorted(BatchSizeRange(*entry) for entry in listed)
    if ranges[0].first != 1:
        raise ValueError(f"expected {_RANGES} to start at a batch size of 1")
    if any(each.first > each.last for each in ranges):
        raise ValueError(f"expected no range in {_RANGES} to end before it starts")
    if any(earlier.last >= later.first for earlier, later in pairwise(ranges)):
        raise ValueError(f"expected the ranges in {_RANGES} not to overlap")
    return tuple(ranges)
