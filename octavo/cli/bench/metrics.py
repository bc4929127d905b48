"""Computes the throughput and latencies (TTFT, TPOT and ITL) of a run, and prints them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from octavo.cli.bench.driver import Trace
from octavo.cli.terminal import warn

_COLUMNS = "Tokens/s", "Req/s", "Failed", "First token", "Between\ntokens", "Between\nchunks"


@dataclass(frozen=True)
class Percentiles:
    """The median and the 99th percentile of a latency, in milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Percentiles | None":
        values = 1e3 * np.fromiter(seconds, float)
        return cls(*np.percentile(values, [50, 99]).round(2).tolist()) if len(values) else None


@dataclass(frozen=True)
class RunMetrics:
    """The results of one run. The field names are the keys of the `--json` report.

    A request that failed adds to no token count and no latency.
    """

    workload: str
    rate: float | None  # requests sent each second, in a sweep
    requests: int
    failed: int
    first_error: str | None
    cut_short: int  # answers with fewer tokens than were asked for
    seconds: float
    prompt_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: Percentiles | None  # time to first token (TTFT)
    between_tokens_ms: Percentiles | None  # time per output token (TPOT): each request's mean
    between_chunks_ms: Percentiles | None  # inter-token latency (ITL), from chunk to chunk

    @classmethod
    def of(cls, workload: str, rate: float | None, traces: list[Trace]) -> "RunMetrics":
        """Computes the metrics from traces of which at least one has no error."""
        good = [trace for trace in traces if not trace.error]
        seconds = max(trace.ended for trace in good) - min(trace.sent for trace in traces)
        tokens = sum(trace.tokens for trace in good)
        return cls(
            workload=workload,
            rate=rate,
            requests=len(traces),
            failed=len(traces) - len(good),
            first_error=next((trace.error for trace in traces if trace.error), None),
            cut_short=sum(trace.tokens < trace.request.max_tokens for trace in good),
            seconds=round(seconds, 3),
            prompt_tokens=sum(trace.prompt_tokens for trace in good),
            output_tokens=tokens,
            requests_per_second=round(len(good) / seconds, 3),
            output_tokens_per_second=round(tokens / seconds, 2),
            first_token_ms=Percentiles.of(trace.arrivals[0] - trace.sent for trace in good),
            between_tokens_ms=Percentiles.of(
                (t.ended - t.arrivals[0]) / (t.tokens - 1) for t in good if t.tokens > 1
            ),
            between_chunks_ms=Percentiles.of(
                later - earlier for t in good for earlier, later in itertools.pairwise(t.arrivals)
            ),
        )

    @property
    def name(self) -> str:
        return f"{self.workload} at {self.rate:g}/s" if self.rate else self.workload


def print_table(runs: list[RunMetrics]) -> None:
    """Prints one row for each run."""
    caption = "Times are the median / the 99th percentile, in ms."
    table = Table(box=box.SIMPLE_HEAD, caption=caption, padding=(0, 0, 0, 1), show_edge=False)
    table.add_column("", no_wrap=True)
    for title in _COLUMNS:
        table.add_column(title, justify="right", no_wrap=True)
    for run in runs:
        latencies = run.first_token_ms, run.between_tokens_ms, run.between_chunks_ms
        table.add_row(
            run.name,
            *map(format_number, (run.output_tokens_per_second, run.requests_per_second)),
            str(run.failed),
            *(
                f"{format_number(it.median)} / {format_number(it.p99)}" if it else ""
                for it in latencies
            ),
        )
    Console().print(table)


def warn_of_failures(runs: list[RunMetrics]) -> None:
    """Warns of the requests that failed or were cut short, which the figures do not show."""
    for run in runs:
        if run.failed:
            warn(f"{run.name}: {run.failed} failed, the first with {run.first_error!r}")
        if run.cut_short:
            warn(f"{run.name}: {run.cut_short} answers were shorter than was asked for")


def format_number(value: float) -> str:
    """Formats a number without decimals from 10 up, and with two significant digits below."""
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
