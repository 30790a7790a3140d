"""--speculative-config, with vLLM's fields."""

import json
from dataclasses import dataclass

MOST_DRAFTS = 16
_METHODS = {
    "mtp": "mtp",
    "deepseek_mtp": "mtp",
    "glm4_moe_mtp": "mtp",
    "glm4_moe_lite_mtp": "mtp",
    "ngram": "ngram",
}
_LONGEST_LOOKUP = 64


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str  # mtp or ngram
    drafts: int
    shortest_match: int = 3  # for ngram: how many of the last tokens must have occurred before
    longest_match: int = 6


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
    if fields:
        raise ValueError(f"expected no {', '.join(fields)} with the method {method}")
    return config
