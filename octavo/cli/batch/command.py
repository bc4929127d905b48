"""The command line of `octavo batch`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from octavo.cli import options
from octavo.cli.terminal import progress_bar, warn

EXIT_ROWS_FAILED = 3  # 1 is for a run that stopped, and 2 for a wrong command line
_INPUT_HELP = "JSON Lines: rows with prompt or messages, or OpenAI's batch format."
_MODEL_HELP = "The model for rows that name none. By default the server's first."


def batch(
    source: Annotated[Path, Argument(metavar="IN", help=_INPUT_HELP)],
    out: Annotated[Path, Argument(metavar="OUT", help="The output. If it exists, it is resumed.")],
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ClientKey = None,
    model: Annotated[str | None, Option(help=_MODEL_HELP)] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The limit for rows with none.")] = None,
    concurrency: Annotated[int, Option(min=1, max=4096, help="Requests to send at once.")] = 32,
) -> None:
    """Run a file of requests against a running server, at low priority."""
    from octavo.cli.batch.rows import Defaults
    from octavo.cli.batch.run import run_batch
    from octavo.cli.http_client import Server

    server, defaults = Server(url, api_key), Defaults(model, max_tokens)
    with progress_bar("Reading the input", "Running", "requests") as progress:
        totals = run_batch(server, source, out, defaults, concurrency, progress)
    print(f"{out} has {totals.answers} answers and {totals.errors} errors")
    if totals.errors:
        warn("the same command tries the failed rows again")
        raise Exit(EXIT_ROWS_FAILED)
