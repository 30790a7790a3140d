"""fourstroke at its default settings against other servers, on one model, through HTTP.

All servers stay up and take turns at each workload, in an order that rotates from run to run.
"""

import argparse
import json
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from benchmarks.chart import OURS, Figures, best_peer, draw
from benchmarks.servers import Server, processor, running, serving
from fourstroke.cli.bench.workloads import STANDARD
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import integer

REST_SECONDS = 1.5  # some servers spin for a while after their last request

Starters = dict[str, Callable[[], AbstractContextManager[Server]]]


def throughputs(starters: Starters, workloads: Sequence[str], runs: int) -> Figures:
    names = list(starters)
    figures: Figures = {workload: {name: [] for name in names} for workload in workloads}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start()) for name, start in starters.items()}
        for run in range(runs):
            first = run % len(names)
            for workload in workloads:
                for name in names[first:] + names[:first]:
                    time.sleep(REST_SECONDS)
                    rate = servers[name].measure(workload, seed=run)["total_tok_s"]
                    figures[workload][name].append(rate)
                    print(f"Run {run + 1}, {workload}, {name}: {rate} tokens/s", file=sys.stderr, flush=True)
    return figures


def start_up_seconds(starters: Starters, runs: int) -> dict[str, list[float]]:
    """Each server's first start fills its caches, and does not count."""
    seconds: dict[str, list[float]] = {name: [] for name in starters}
    for _ in range(1 + runs):
        for name, start in starters.items():
            started = time.perf_counter()
            with start():
                seconds[name].append(time.perf_counter() - started)
    return {name: each[1:] for name, each in seconds.items()}


def spread(values: Sequence[float], digits: int) -> str:
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def table(figures: Figures) -> str:
    names = list(next(iter(figures.values())))
    lines = [f"| Workload | {' | '.join(names)} | Over the best peer |", "|---" * (len(names) + 2) + "|"]
    for workload, rates in figures.items():
        best = best_peer(rates)
        cells = " | ".join(spread(rates[name], 0) for name in names)
        lines.append(f"| `{workload}` | {cells} | {statistics.median(rates[OURS]) / best:.2f} |")
    return "\n".join(lines)


def peer(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    if name in ("", OURS) or "{port}" not in command:
        raise argparse.ArgumentTypeError("expected NAME=COMMAND, with {port} in the command")
    return name, shlex.split(command)


def compare(arguments: argparse.Namespace) -> None:
    starters: Starters = {OURS: partial(serving, arguments.model)}
    starters |= {name: partial(running, command, "/health") for name, command in arguments.peer}
    if arguments.start_up:
        for name, seconds in start_up_seconds(starters, arguments.runs).items():
            print(f"{name}: ready in {spread(seconds, 1)} s")
        return
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    figures = throughputs(starters, arguments.workload, arguments.runs)
    results[arguments.title or Path(arguments.model).name] = figures
    arguments.results.write_text(json.dumps(results, indent=2))
    print(f"{processor()}; prompt and output tokens per second\n\n{table(figures)}")
    draw(results, arguments.results.with_suffix(".svg"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="folder or Hub id that fourstroke serves")
    add("--peer", type=peer, action="append", required=True, help="NAME=COMMAND, with {port}; repeatable")
    add("--workload", nargs="+", choices=STANDARD, default=list(STANDARD))
    add("--runs", type=integer(1), default=3, help="of each server (default: %(default)s)")
    add("--start-up", action="store_true", help="time starts instead of workloads")
    add("--title", help="the model's name in the results and the chart")
    add(
        "--results",
        type=Path,
        default=Path("peers.json"),
        help="gains this model's figures; the chart of all is drawn beside it (default: %(default)s)",
    )
    try:
        compare(parser.parse_args())
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
