"""Checks what `octavo bench` was asked for, runs it and writes the results."""

import dataclasses
import importlib.util
import itertools
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from octavo.cli.bench.driver import Target, drive
from octavo.cli.bench.figures import Figures
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS, Load, draw
from octavo.errors import StartupError

_SWEEP_SECONDS, _FEWEST_IN_SWEEP = 30, 16
_MAX_REQUESTS = 100_000


class Planned(NamedTuple):
    workload: str
    rate: float | None
    load: Load


def plan(
    workloads: list[str], rates: list[str], requests: int | None, seed: int | None
) -> list[Planned]:
    """Lengths and times of arrival are always the same. The words are new, so none is cached."""
    sweep: list[float | None] = [*sorted(set(map(_rate, _items(rates))))] or [None]
    names = _items(workloads) or (["chat"] if rates else [*WORKLOADS])
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise StartupError(f"there is no workload {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    words, planned = random.Random(seed), []
    for name, rate in itertools.product(dict.fromkeys(names), sweep):
        usual = max(round(rate * _SWEEP_SECONDS), _FEWEST_IN_SWEEP) if rate else 0
        count = requests or min(usual, _MAX_REQUESTS) or WORKLOADS[name].requests
        workload = dataclasses.replace(WORKLOADS[name], requests=count)
        planned.append(
            Planned(name, rate, draw(workload, words, rate=rate, lengths=random.Random(0)))
        )
    return planned


def read_fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise StartupError(f"--extra is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise StartupError('--extra must be a JSON object, such as {"top_k": 40}')
    return fields


def check_outputs(report: Path | None, plot: Path | None) -> None:
    """Before the run, which would otherwise be lost."""
    for path in filter(None, (report, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise StartupError(f"cannot write {path}: it is a folder, or its folder is missing")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot must end in .png, .svg or .pdf, and {plot} does not")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib: pip install matplotlib")


async def measure(
    target: Target, planned: list[Planned], progress: Callable[[int, int], None]
) -> tuple[list[Figures], str | None]:
    """It stops at a run in which every request fails, and then also gives the cause."""
    loads = [Planned("the warm-up", None, draw(WARM_UP, random.Random())), *planned]
    total, done = sum(len(each.load.jobs) for each in loads), itertools.count(1)
    runs: list[Figures] = []
    for name, rate, load in loads:
        traces = await drive(target, load, lambda: progress(next(done), total))
        if all(trace.error for trace in traces):
            return runs[1:], f"every request of {name} failed: {traces[0].error}"
        runs.append(Figures.of(name, rate, traces))
    return runs[1:], None


def save(runs: list[Figures], model: str, report: Path | None, plot: Path | None) -> None:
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
    return [item for each in given for item in each.replace(",", " ").split()]


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise StartupError(f"--rate takes requests a second, such as 0.5,1,2, and not {text!r}")
    return rate
