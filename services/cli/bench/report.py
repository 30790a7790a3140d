"""From the times of chunks to figures, and from figures to a table."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from fourstroke.cli.bench.client import TimedReply
from fourstroke.cli.bench.workloads import AnyWorkload, Conversations

Result = dict[str, Any]

COLUMNS = {
    "output_tok_s": "output tok/s",
    "total_tok_s": "total tok/s",
    "ttft_p50_ms": "TTFT p50 ms",
    "ttft_p99_ms": "TTFT p99 ms",
    "itl_p50_ms": "ITL p50 ms",
    "itl_p99_ms": "ITL p99 ms",
    "cached_tokens": "cached",
}
TURN_ROWS = {
    "first_turn_ttft_p50_ms": "TTFT of first turns, p50 ms",
    "later_turn_ttft_p50_ms": "TTFT of later turns, p50 ms",
    "later_turn_ttft_p99_ms": "TTFT of later turns, p99 ms",
    "tpot_p50_ms": "time per output token, p50 ms",
    "tpot_p99_ms": "time per output token, p99 ms",
    "itl_max_ms": "longest gap, ms",
    "cache_hit_percent": "cache hits, % of prompt tokens",
}


def summarise(workload: AnyWorkload, replies: Sequence[TimedReply], seconds: float) -> Result:
    """Rates are over the whole workload, prefill included, and the total counts cached tokens too."""
    produced = workload.requests * workload.output_tokens
    waits = [reply.chunk_times[0] - reply.sent_at for reply in replies]
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.chunk_times)]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return {
        "wall_s": round(seconds, 2),
        "output_tok_s": round(produced / seconds, 2),
        "total_tok_s": round((workload.all_prompt_tokens + produced) / seconds, 1),
        "ttft_p50_ms": _percentile_ms(waits, 50),
        "ttft_p99_ms": _percentile_ms(waits, 99),
        "itl_p50_ms": _percentile_ms(gaps, 50),
        "itl_p99_ms": _percentile_ms(gaps, 99),
        # Well under 1, the server merges tokens, and the gaps between chunks overstate those between tokens.
        "chunks_per_token": round(sum(len(reply.chunk_times) for reply in replies) / produced, 2),
        "cached_tokens": sum(cached) if cached else None,
    }


def summarise_turns(workload: Conversations, conversations: Sequence[Sequence[TimedReply]]) -> Result:
    """A first turn reads its whole prompt, so its wait is told apart from those that a cache shortens."""
    replies = [reply for turns in conversations for reply in turns]
    waits = [[reply.chunk_times[0] - reply.sent_at for reply in turns] for turns in conversations]
    later_waits = [wait for turns in waits for wait in turns[1:]]
    paces = [(each.chunk_times[-1] - each.chunk_times[0]) / (workload.output_tokens - 1) for each in replies]
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.chunk_times)]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return {
        "first_turn_ttft_p50_ms": _percentile_ms([turns[0] for turns in waits], 50),
        "later_turn_ttft_p50_ms": _percentile_ms(later_waits, 50),
        "later_turn_ttft_p99_ms": _percentile_ms(later_waits, 99),
        "tpot_p50_ms": _percentile_ms(paces, 50),
        "tpot_p99_ms": _percentile_ms(paces, 99),
        "itl_max_ms": _percentile_ms(gaps, 100),
        "cache_hit_percent": round(100 * sum(cached) / workload.all_prompt_tokens, 1) if cached else None,
    }


def table(results: Sequence[Result]) -> str:
    width = max(len("workload"), *(len(result["workload"]) for result in results))
    lines = ["workload".ljust(width) + "".join(f"{title:>14}" for title in COLUMNS.values())]
    for result in results:
        if result["ok"]:
            cells = "".join(_cell(result[key]) for key in COLUMNS)
        else:
            cells = f"  failed: {result['error']}"
        lines.append(f"{result['workload']:<{width}}{cells}")
        lines += [f"  {title:<32}{_cell(result[key])}" for key, title in TURN_ROWS.items() if key in result]
    return "\n".join(lines)


def _cell(figure: float | None) -> str:
    return ("-" if figure is None else f"{figure:,}").rjust(14)


def _percentile_ms(seconds: Sequence[float], percent: int) -> float | None:
    """By nearest rank, so under 100 samples the 99th is the largest."""
    if not seconds:
        return None
    return round(1000 * sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1], 1)
