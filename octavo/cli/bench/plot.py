"""Plots throughput and latency side by side: bars over workloads, or lines over request rates."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from octavo.cli.bench.metrics import Percentiles, RunMetrics, format_number

Series = dict[str, list[float]]  # by its label in the legend, a value for each run


def save_plot(runs: list[RunMetrics], title: str, path: Path) -> None:
    """Writes a picture with three panels: throughput, TTFT and TPOT."""
    panels = {
        "Output tokens per second": {"": [run.output_tokens_per_second for run in runs]},
        "First token, ms": _latency_series([run.first_token_ms for run in runs]),
        "Between tokens, ms": _latency_series([run.between_tokens_ms for run in runs]),
    }
    plot_panel = _lines if runs[0].rate else _bars
    figure = Figure((11, 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (label, series) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        plot_panel(axes, runs, series)
        axes.set_title(label)
        axes.spines[["top", "right"]].set_visible(False)
        if len(series) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def _latency_series(latencies: list[Percentiles | None]) -> Series:
    known = [each or Percentiles(math.nan, math.nan) for each in latencies]
    return {"median": [each.median for each in known], "p99": [each.p99 for each in known]}


def _bars(axes: Any, runs: list[RunMetrics], series: Series) -> None:
    """Draws a group of bars for each run."""
    width = 0.8 / len(series)
    for place, (label, heights) in enumerate(series.items()):
        bars = axes.bar([i + place * width for i in range(len(runs))], heights, width, label=label)
        axes.bar_label(bars, fmt=format_number, fontsize=8)
    axes.set_xticks([i + 0.4 - width / 2 for i in range(len(runs))], [run.name for run in runs])


def _lines(axes: Any, runs: list[RunMetrics], series: Series) -> None:
    """Draws each series against the request rate, in one colour for each workload."""
    for place, workload in enumerate(dict.fromkeys(run.workload for run in runs)):
        own = [i for i, run in enumerate(runs) if run.workload == workload]
        for (label, values), style in zip(series.items(), ("o-", "x--"), strict=False):
            points = [runs[i].rate for i in own], [values[i] for i in own]
            axes.plot(*points, style, color=f"C{place}", label=f"{workload} {label}")
    axes.set_xlabel("Requests per second sent")
    axes.set_ylim(bottom=0)
