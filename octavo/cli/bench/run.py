"""Checks what `octavo bench` was asked for, runs it and writes the results."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

from octavo.cli.bench.driver import Target, drive
from octavo.cli.bench.metrics import RunMetrics
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS, Load, sample_load
from octavo.cli.terminal import OnProgress
from octavo.errors import StartupError, as_startup_error

_SWEEP_SECONDS = 30  # how long each rate of a sweep is sent for, by default
_MIN_SWEEP_REQUESTS = 16
_MAX_REQUESTS = 100_000


class PlannedRun(NamedTuple):
    """One run to make: a workload's requests, at one rate if it is part of a sweep."""

    workload: str
    rate: float | None
    load: Load


def plan(
    workloads: list[str], rates: list[str], requests: int | None, seed: int | None
) -> list[PlannedRun]:
    """Returns a run for each workload at each rate.

    Lengths and arrival times are always the same, so that results can be compared. The words are
    new unless there is a `seed`, so that no prompt is in the server's prefix cache.
    """
    sweep: list[float | None] = [*sorted(set(map(_rate, _items(rates))))] or [None]
    names = _items(workloads) or (["chat"] if rates else [*WORKLOADS])
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise StartupError(f"there is no workload {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    words, planned = random.Random(seed), []
    for name, rate in itertools.product(dict.fromkeys(names), sweep):
        count = WORKLOADS[name].requests
        if rate:
            count = min(max(round(rate * _SWEEP_SECONDS), _MIN_SWEEP_REQUESTS), _MAX_REQUESTS)
        workload = dataclasses.replace(WORKLOADS[name], requests=requests or count)
        load = sample_load(workload, words, rate=rate, lengths=random.Random(0))
        planned.append(PlannedRun(name, rate, load))
    return planned


def read_fields(text: str) -> dict[str, Any]:
    """Parses the value of `--extra`."""
    with as_startup_error("--extra is not JSON", ValueError):
        fields = json.loads(text)
    if not isinstance(fields, dict):
        raise StartupError('--extra must be a JSON object, such as {"top_k": 40}')
    return fields


def check_outputs(report: Path | None, plot: Path | None) -> None:
    """Refuses output paths that cannot be written, before a run whose results would be lost."""
    for path in filter(None, (report, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise StartupError(f"cannot write {path}: it is a folder, or its folder is missing")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot must end in .png, .svg or .pdf, and {plot} does not")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib: pip install matplotlib")


async def measure(
    target: Target, planned: list[PlannedRun], progress: OnProgress
) -> tuple[list[RunMetrics], str | None]:
    """Warms the server up, then makes each run. Returns their metrics, and why it stopped early.

    It stops at the first run in which every request fails.
    """
    loads = [PlannedRun("the warm-up", None, sample_load(WARM_UP, random.Random())), *planned]
    total, done = sum(len(each.load.requests) for each in loads), itertools.count(1)
    runs: list[RunMetrics] = []
    for name, rate, load in loads:
        traces = await drive(target, load, lambda: progress(next(done), total))
        if all(trace.error for trace in traces):
            return runs[1:], f"every request of {name} failed: {traces[0].error}"
        runs.append(RunMetrics.of(name, rate, traces))
    return runs[1:], None


def save(runs: list[RunMetrics], model: str, report: Path | None, plot: Path | None) -> None:
    """Writes the JSON report and the plot, each if it has a path."""
    try:
        if report:
            content = {"model": model, "runs": list(map(dataclasses.asdict, runs))}
            report.write_text(json.dumps(content, indent=2) + "\n")
        if plot:
            from octavo.cli.bench.plot import save_plot

            save_plot(runs, model, plot)
    except OSError as error:
        raise StartupError(f"cannot write {error.filename}: {error.strerror}") from error


def _items(given: list[str]) -> list[str]:
    """Splits the values of a repeated flag at commas and spaces."""
    return [item for each in given for item in each.replace(",", " ").split()]


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise StartupError(f"--rate takes requests a second, such as 0.5,1,2, and not {text!r}")
