"""`fourstroke plan`: whether a model fits, and what it would hold, before anything is downloaded."""

import json
import logging
import textwrap
from dataclasses import dataclass
from typing import Any

from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import one_of, option, switch
from fourstroke.worker.config.memory import GIB, cache_bytes_per_token, rank_cache_bytes_per_token
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.tools.cards import CARDS
from fourstroke.worker.tools.estimate import CONVERSATION_TOKENS, METHOD
from fourstroke.worker.tools.plan import Planner


@dataclass(frozen=True)
class PlanSettings(ServeSettings):
    gpu: str | None = option(None, one_of(*CARDS), f"one of {', '.join(CARDS)}; if absent, this machine")
    json: bool = option(False, switch, "print JSON")


def run(settings: PlanSettings) -> None:
    if settings.model is None:
        raise StartupError("Name a model: a Hugging Face id, or a folder that holds its config.json.")
    logging.getLogger("fourstroke").setLevel(logging.WARNING)
    report = _report(Planner(Checkpoint.open(settings), settings, settings.gpu), settings.model)
    print(json.dumps(report, indent=2) if settings.json else _as_text(report))


def _report(planner: Planner, model: str) -> dict[str, Any]:
    fit, gpu, bound = planner.fit(), planner.backend.gpu, planner.decode_bound()
    stored = planner.stored()
    return {
        "model": model,
        "parameters": stored.parameters,
        "checkpoint_tensors": stored.tensors,
        "checkpoint_bytes": stored.bytes,
        "weight_formats": stored.formats,
        "device": gpu.name if gpu else "CPU",
        "ranks": planner.parallel.ranks,
        "backend": str(planner.backend).removeprefix("the "),
        "weight_bytes_per_rank": fit.weight_bytes_per_rank,
        "cache_bytes_per_token": cache_bytes_per_token(planner.config, planner.formats),
        "cache_bytes_per_token_per_rank": rank_cache_bytes_per_token(
            planner.config, planner.formats, planner.parallel
        ),
        "fits": fit.problem is None,
        "problem": fit.problem,
        "cache_tokens": fit.cache_tokens * planner.parallel.data,
        "host_tier_tokens": planner.tier_tokens(),
        "longest_context": fit.longest_context,
        "concurrency": [
            {"tokens": length, "requests": count} for length, count in planner.concurrency(fit).items()
        ],
        "estimated_decode_bound_tokens_per_second": bound and round(bound),
        "layouts_that_fit": [
            {"ranks": layout.ranks, "flags": _flags(layout), "longest_context": other.longest_context}
            for layout, other in (planner.layouts_that_fit() if fit.problem else ())
        ],
        "layouts": [
            {
                "ranks": each.parallel.ranks,
                "flags": _flags(each.parallel),
                "problem": each.fit.problem,
                "conversations": each.conversations,
                "estimated_tokens_per_second_alone": each.pace_alone and round(each.pace_alone),
                "estimated_tokens_per_second_when_full": each.pace_when_full and round(each.pace_when_full),
            }
            for each in planner.compare_layouts()
        ],
        "conversation_tokens": CONVERSATION_TOKENS,
        "estimate": METHOD,
    }


def _flags(layout: ParallelConfig) -> str:
    sizes = {
        "tensor": layout.tensor,
        "pipeline": layout.pipeline,
        "data": layout.data,
        "decode-context": layout.context,
    }
    flags = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
    return (
        " ".join([*flags, *["--enable-expert-parallel"] * layout.expert_parallel])
        or "--tensor-parallel-size 1"
    )


def _as_text(report: dict[str, Any]) -> str:
    rank = "rank" if report["device"] == "CPU" else "GPU"
    rows = [
        ("Model", f"{report['model']}, {report['parameters']:,} parameters"),
        (
            "Checkpoint",
            f"{report['checkpoint_tensors']:,} tensors, {report['checkpoint_bytes'] / 1e9:,.1f} GB; "
            f"{', '.join(report['weight_formats']) or 'not quantised'}",
        ),
        ("Hardware", f"{report['ranks']} x {report['device']}, {report['backend']}"),
        ("Weights", f"{report['weight_bytes_per_rank'] / GIB:,.1f} GiB per {rank}"),
        (
            "Cache per token",
            f"{report['cache_bytes_per_token']:,} bytes; "
            f"{report['cache_bytes_per_token_per_rank']:,} per {rank}",
        ),
    ]
    if not report["fits"]:
        rows.append(("Does not fit", report["problem"]))
        for layout in report["layouts_that_fit"]:
            rows.append(
                (f"On {layout['ranks']} GPUs", f"{layout['flags']} (context {layout['longest_context']:,})")
            )
    else:
        at_once = (f"{each['requests']} of {each['tokens']:,} tokens" for each in report["concurrency"])
        rows += [
            ("Cache", f"about {report['cache_tokens']:,} tokens"),
            *[("In host memory", f"about {report['host_tier_tokens']:,} tokens")]
            * bool(report["host_tier_tokens"]),
            ("Longest context", f"{report['longest_context']:,} tokens"),
            ("Requests at once", ", or ".join(at_once)),
        ]
        if bound := report["estimated_decode_bound_tokens_per_second"]:
            rows.append(
                (
                    "Decode",
                    f"under {bound:,} steps/s for one request: an estimate from bandwidth",
                )
            )
    return "\n".join([*(f"{name:<18}{text}" for name, text in rows), *_comparison(report)])


def _comparison(report: dict[str, Any]) -> list[str]:
    if not report["layouts"]:
        return []
    width = max(len(layout["flags"]) for layout in report["layouts"])
    line = f"{{:<{width}}}{{:>8}}{{:>16}}{{:>16}}".format
    lines = [
        "",
        line(
            f"Conversations of {report['conversation_tokens']:,} tokens",
            "held",
            "tokens/s alone",
            "each, if full",
        ),
    ]
    for layout in report["layouts"]:
        paces = (layout[f"estimated_tokens_per_second_{case}"] or "-" for case in ("alone", "when_full"))
        lines.append(line(layout["flags"], layout["conversations"], *paces))
    return [*lines, "", *textwrap.wrap(f"Paces are estimates: {report['estimate']}.", 100)]
