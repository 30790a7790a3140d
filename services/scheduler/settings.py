"""The scheduler's flags."""

from dataclasses import dataclass
from typing import Literal

from fourstroke.common.settings import RedisSettings, integer, option, positive_number, several, switch


def _pace(text: str) -> float | Literal["auto", "off"]:
    match text.lower():
        case "auto":
            return "auto"
        case "off":
            return "off"
    try:
        return positive_number(text)
    except ValueError:
        raise ValueError("expected auto, off, or seconds above 0") from None


@dataclass(frozen=True)
class SchedulerSettings(RedisSettings):
    scheduler_listen: str = option(
        "127.0.0.1:8101", str, "HOST:PORT or unix:PATH that the scheduler listens on"
    )
    worker_address: tuple[str, ...] = option(("127.0.0.1:8102",), several, "where the worker groups listen")
    enable_prefix_caching: bool = option(
        True, switch, "let requests reuse the cache blocks of equal prefixes"
    )
    max_queued_requests: int = option(16384, integer(1), "most requests held at once, waiting or running")
    max_queued_tokens: int = option(1 << 25, integer(1), "most prompt tokens held at once")
    max_queued_bytes: int = option(
        1 << 30, integer(1), "most bytes of prompts, grammars and lists held at once"
    )
    decode_pace: float | Literal["auto", "off"] = option(
        "auto", _pace, "seconds between a stream's tokens while prompts are read, or auto, or off"
    )
