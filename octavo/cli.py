"""The `octavo` command."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import octavo
from deployments import embedded
from octavo.errors import StartupError
from octavo.flags import takes_settings
from octavo.served import resolve
from octavo.settings import read_settings

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A language-model server on Ray Serve."""
    if context.invoked_subcommand is None:
        print(octavo.__version__ if version else context.get_help())


@app.command()
@takes_settings
def serve(
    name: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A hub id or a folder.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    **flags: Any,
) -> None:
    """Serve a model to OpenAI clients, on a Ray of its own."""
    # There is nothing to clean up yet, and Python would wait for a download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if name and flags["model"] not in (None, name):
        raise StartupError(f"two models are given: {name!r} and --model {flags['model']!r}")
    settings = read_settings(flags | {"model": name or flags["model"]})
    _check_port(host, port)
    model = resolve(settings)
    model.source.weight_files(progress=True)

    with contextlib.ExitStack() as stack:
        with _loading() as progress:
            logs = stack.enter_context(embedded.running(settings, model, host, port, progress))
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        _announce(model.name, f"http://{f'[{local}]' if ':' in local else local}:{port}", logs)
        while True:
            time.sleep(3600)


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from error


@contextlib.contextmanager
def _loading() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line at each quarter in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task("Starting Ray", total=None)
            yield lambda done, total: bar.update(
                task, description="Loading weights", completed=done, total=total
            )
        return
    quarters: set[int] = set()

    def log(done: int, total: int) -> None:
        if (quarter := 4 * done // total) not in quarters:
            quarters.add(quarter)
            print(f"Loading weights: {done} of {total} tensors", file=sys.stderr)

    print("Starting Ray", file=sys.stderr)
    yield log


def _announce(name: str, url: str, logs: Path) -> None:
    """Asks as a client would, since the proxy learns of the graph a moment after it is up."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while True:
        try:
            with opener.open(f"{url}/health", timeout=10) as response:
                runtime = json.load(response)["runtime"]
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(f"{url}/health does not answer ({error}); see {logs}") from error
            time.sleep(0.1)
    print(f"Logs are in {logs}", file=sys.stderr)
    how = "no generator until the first request"
    if runtime:
        how = "{device}, {kernels} kernels, quantization {quantization}".format(**runtime)
        if (runtime["device"], runtime["kernels"]) == ("cpu", "reference"):
            print(
                "warning: running on the slow reference ops. The native kernels need a C++ "
                "compiler when octavo is installed.",
                file=sys.stderr,
            )
    print(f"octavo is ready at {url}/v1 with {name} ({how})", flush=True)


def main() -> None:
    try:
        sys.exit(app(standalone_mode=False))
    except StartupError as error:
        print(f"octavo: {error}", file=sys.stderr)
        sys.exit(1)
    except typer.TyperException as error:
        print(f"octavo: {error.format_message()}", file=sys.stderr)
        sys.exit(2)
