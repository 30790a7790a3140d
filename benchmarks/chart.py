"""The chart of a comparison: a panel for each model, with each workload scaled to its best peer."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Figures = dict[str, dict[str, list[float]]]  # tokens per second, by workload, server and run

OURS = "fourstroke"
OUR_COLOUR, PEER_COLOURS = "#d9480f", ("#868e96", "#4c7ab0", "#5c940d", "#845ef7")


def best_peer(rates: dict[str, list[float]]) -> float:
    return max(statistics.median(each) for name, each in rates.items() if name != OURS)


def draw(results: dict[str, Figures], path: Path) -> None:
    names = dict.fromkeys(name for figures in results.values() for each in figures.values() for name in each)
    colours = {name: PEER_COLOURS[at % len(PEER_COLOURS)] for at, name in enumerate(list(names)[1:])}
    figure = Figure(figsize=(5 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(ncols=len(results), squeeze=False)[0]
    for axes, (title, figures) in zip(panels, results.items(), strict=True):
        _draw_panel(axes, figures, colours | {OURS: OUR_COLOUR})
        axes.set_title(title, loc="left", fontweight="bold")
    panels[0].set_ylabel("Throughput, times the best peer's")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, figures: Figures, colours: dict[str, str]) -> None:
    names = list(next(iter(figures.values())))
    width = 0.8 / len(names)
    for at, rates in enumerate(figures.values()):
        best = best_peer(rates)
        for place, name in enumerate(names):
            middle, low, high = (pick(rates[name]) / best for pick in (statistics.median, min, max))
            bars = axes.bar(
                at + (place + 0.5) * width - 0.4,
                middle,
                width,
                yerr=[[middle - low], [high - middle]],
                color=colours[name],
                label=None if at else name,
                error_kw={"linewidth": 0.8},
            )
            if name == OURS:
                axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.set_xticks(range(len(figures)), list(figures))
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.25)
    axes.legend(frameon=False, ncols=len(names), loc="upper left")
