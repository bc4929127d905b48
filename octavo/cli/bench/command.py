"""The command line of `octavo bench`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from octavo.cli import options
from octavo.cli.terminal import progress_bar
from octavo.errors import StartupError

_WORKLOAD_HELP = "The workloads to run: solo, chat, long or prefix. By default all."
_RATE_HELP = "Request rates to sweep over, in requests a second, such as 1,2,4."


def bench(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ClientKey = None,
    model: options.Model = None,
    workload: Annotated[list[str] | None, Option(help=_WORKLOAD_HELP)] = None,
    rate: Annotated[list[str] | None, Option(help=_RATE_HELP)] = None,
    requests: Annotated[int | None, Option(min=1, max=100_000, help="Requests per run.")] = None,
    chat: Annotated[bool, Option("--chat", help="Use /v1/chat/completions.")] = False,
    extra: Annotated[str, Option(metavar="JSON", help="Fields to add to every request.")] = "{}",
    seed: Annotated[int | None, Option(help="Seed the prompts. By default they are new.")] = None,
    report: Annotated[Path | None, Option("--json", help="Write the results here.")] = None,
    plot: Annotated[Path | None, Option(help="Write a .png, .svg or .pdf here.")] = None,
) -> None:
    """Measure the throughput and latency of an OpenAI-compatible server."""
    from octavo.cli.bench import driver, metrics, run
    from octavo.cli.http_client import Server

    planned, fields = run.plan(workload or [], rate or [], requests, seed), run.read_fields(extra)
    run.check_outputs(report, plot)
    server = Server(url, api_key)
    model = model or asyncio.run(server.first_model())
    with progress_bar("Warming up", "Measuring", "requests") as progress:
        target = driver.Target(server, {"model": model} | fields, chat)
        runs, failure = asyncio.run(run.measure(target, planned, progress))
    if runs:
        metrics.print_table(runs)
        run.save(runs, model, report, plot)
        metrics.warn_of_failures(runs)
    if failure:
        raise StartupError(failure)
