"""Throughput and latency side by side: bars over workloads, or lines over request rates."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from octavo.cli.bench.figures import Figures

_PANELS = {
    "Output tokens per second": ["output_tokens_per_second"],
    "First token, ms": ["first_token_ms.median", "first_token_ms.p99"],
    "Between tokens, ms": ["between_tokens_ms.median", "between_tokens_ms.p99"],
}


def save_plot(runs: list[Figures], title: str, path: Path) -> None:
    figure = Figure((11, 3.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (label, fields) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        (_lines if runs[0].rate else _bars)(axes, runs, fields)
        axes.set_title(label)
        axes.spines[["top", "right"]].set_visible(False)
        if len(fields) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def _bars(axes: Any, runs: list[Figures], fields: list[str]) -> None:
    values = {field.partition(".")[2]: [_value(run, field) for run in runs] for field in fields}
    width = 0.8 / len(fields)
    for place, (label, heights) in enumerate(values.items()):
        bars = axes.bar([i + place * width for i in range(len(runs))], heights, width, label=label)
        axes.bar_label(bars, fmt=lambda v: f"{v:.0f}" if v >= 10 else f"{v:.2g}", fontsize=8)
    axes.set_xticks([i + 0.4 - width / 2 for i in range(len(runs))], [run.name for run in runs])


def _lines(axes: Any, runs: list[Figures], fields: list[str]) -> None:
    for place, workload in enumerate(dict.fromkeys(run.workload for run in runs)):
        own = [run for run in runs if run.workload == workload]
        for field, style in zip(fields, ("o-", "x--"), strict=False):
            points = [run.rate for run in own], [_value(run, field) for run in own]
            label = f"{workload} {field.partition('.')[2]}"
            axes.plot(*points, style, color=f"C{place}", label=label)
    axes.set_xlabel("Requests per second sent")
    axes.set_ylim(bottom=0)


def _value(run: Figures, field: str) -> float:
    name, _, part = field.partition(".")
    value = getattr(run, name)
    return float(getattr(value, part, math.nan) if part else value)
