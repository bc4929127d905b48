"""The figures of one run, and their table."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from rich import box
from rich.table import Table

from octavo.cli.bench.driver import Trace


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Spread | None":
        values = 1e3 * np.fromiter(seconds, float)
        return cls(*np.percentile(values, [50, 99]).round(2).tolist()) if len(values) else None


@dataclass(frozen=True)
class Figures:
    """A request that failed counts only in `failed`."""

    workload: str
    rate: float | None
    requests: int
    failed: int
    first_error: str | None
    cut_short: int
    seconds: float
    prompt_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: Spread | None
    between_tokens_ms: Spread | None  # each request's mean, since a chunk may have many
    between_chunks_ms: Spread | None

    @classmethod
    def of(cls, workload: str, rate: float | None, traces: list[Trace]) -> "Figures":
        """At least one of them has no error."""
        good = [trace for trace in traces if not trace.error]
        seconds = max(trace.ended for trace in good) - min(trace.sent for trace in traces)
        tokens = sum(trace.tokens for trace in good)
        return cls(
            workload=workload,
            rate=rate,
            requests=len(traces),
            failed=len(traces) - len(good),
            first_error=next((trace.error for trace in traces if trace.error), None),
            cut_short=sum(trace.tokens < trace.job.max_tokens for trace in good),
            seconds=round(seconds, 3),
            prompt_tokens=sum(trace.prompt_tokens for trace in good),
            output_tokens=tokens,
            requests_per_second=round(len(good) / seconds, 3),
            output_tokens_per_second=round(tokens / seconds, 2),
            first_token_ms=Spread.of(trace.arrivals[0] - trace.sent for trace in good),
            between_tokens_ms=Spread.of(
                (t.ended - t.arrivals[0]) / (t.tokens - 1) for t in good if t.tokens > 1
            ),
            between_chunks_ms=Spread.of(
                later - earlier for t in good for earlier, later in itertools.pairwise(t.arrivals)
            ),
        )

    @property
    def name(self) -> str:
        return f"{self.workload} at {self.rate:g}/s" if self.rate else self.workload


def table_of(runs: list[Figures]) -> Table:
    caption = "Times are the median / the 99th percentile, in ms."
    table = Table(box=box.SIMPLE_HEAD, caption=caption, padding=(0, 0, 0, 1), show_edge=False)
    table.add_column("", no_wrap=True)
    for title in (
        "Tokens/s",
        "Req/s",
        "Failed",
        "First token",
        "Between\ntokens",
        "Between\nchunks",
    ):
        table.add_column(title, justify="right", no_wrap=True)
    for run in runs:
        spreads = run.first_token_ms, run.between_tokens_ms, run.between_chunks_ms
        table.add_row(
            run.name,
            *map(_short, (run.output_tokens_per_second, run.requests_per_second)),
            str(run.failed),
            *(f"{_short(it.median)} / {_short(it.p99)}" if it else "" for it in spreads),
        )
    return table


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
