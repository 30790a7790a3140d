"""`fourstroke profile`: what one rank's steps launch and, on a GPU, where their time goes."""

import json
import os
from dataclasses import dataclass
from typing import Any

from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import one_of, option, switch
from fourstroke.worker.config import probe
from fourstroke.worker.tools.cards import CARDS

KERNELS_SHOWN = 8
_ROW = "{:<9}{:>9}{:>7}{:>9}{:>10}{:>8}{:>12}{:>13}{:>10}{:>10}"
_TRANSFER = (
    "A {kind} of {tokens:,} tokens takes {launches} launches; {copies} copies carry its {bytes:,} bytes."
)
_COUNTS = ("kind", "requests", "rows", "history", "launches", "eager_launches", "host_waits", "collectives")


@dataclass(frozen=True)
class ProfileSettings(ServeSettings):
    gpu: str | None = option(
        None, one_of(*CARDS), f"only count, for one of {', '.join(CARDS)}; if absent, time this machine's GPU"
    )
    json: bool = option(False, switch, "print JSON")


def run(settings: ProfileSettings) -> None:
    if settings.model is None:
        raise StartupError("Name a model: a Hugging Face id, or a folder that holds its config.json.")
    if settings.attention_backend not in ("auto", "triton"):
        raise StartupError(f"Only the triton backend can be profiled, not {settings.attention_backend}.")
    if not probe.has_triton():
        raise StartupError("The triton package is not installed; it exists for Linux only.")
    gpu = CARDS[settings.gpu].as_gpu(settings.gpu, 1) if settings.gpu else _own_gpu()
    os.environ.pop("TRITON_INTERPRET", None)  # read when Triton is imported
    from fourstroke.worker.tools.profile.report import Profiler

    profiler = Profiler(Checkpoint.open(settings), settings, gpu, timed=settings.gpu is None)
    report: dict[str, Any] = {"model": settings.model, "device": gpu.name, "timed": bool(profiler.timer)}
    if profiler.timer:
        report["bytes_per_second"], report["operations_per_second"] = map(round, profiler.timer.peaks)
    if settings.kv_offloading_size:
        report["transfers"] = list(profiler.transfers())
    if settings.json:
        print(json.dumps(report | {"steps": list(profiler.steps())}, indent=2))
        return
    print(_heading(report))
    for step in profiler.steps():
        print(_as_text(step), flush=True)
    for transfer in report.get("transfers", ()):
        print(_TRANSFER.format(**transfer))


def _own_gpu() -> probe.Gpu:
    try:
        return probe.find_gpu()
    except probe.NoGpu as missing:
        raise StartupError(
            f"Timing needs a GPU, and {missing}. To count launches without one, name a card: --gpu h200."
        ) from None


def _heading(report: dict[str, Any]) -> str:
    how, timed = "counted without a card", ["", ""]
    if report["timed"]:
        peaks = report["bytes_per_second"] / 1e9, report["operations_per_second"] / 1e12
        how, timed = (
            "with dummy weights; it does {:,.0f} GB/s and {:,.0f} TFLOP/s".format(*peaks),
            ["ms", "of limit"],
        )
    columns = "step", "requests", "rows", "history", "launches", "eager", "host waits", "collectives", *timed
    return (
        f"One rank of {report['model']} on the {report['device']}, {how}\n\n{_ROW.format(*columns).rstrip()}"
    )


def _as_text(step: dict[str, Any]) -> str:
    counts = [step[name] for name in _COUNTS]
    if "milliseconds" not in step:
        return _ROW.format(*counts, "", "").rstrip()
    lines = [_ROW.format(*counts, f"{step['milliseconds']:.2f}", f"{step['share_of_limit']:.0%}")]
    for kernel in step["kernels"][:KERNELS_SHOWN]:
        lines.append(
            f"    {kernel['name'][:58]:<60}{kernel['launches']:>11,.0f} x{kernel['milliseconds']:>10.2f}"
        )
    return "\n".join(lines)
