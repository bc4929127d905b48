"""The `octavo` command."""

import contextlib
import inspect
import json
import os
import signal
import socket
import sys
import time
import typing
import urllib.request
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import octavo
from octavo.errors import StartupError
from octavo.served import resolve
from octavo.settings import Settings, read_settings

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A language-model server on Ray Serve."""
    if context.invoked_subcommand is None:
        print(octavo.__version__ if version else context.get_help())


def serve(
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A hub id or a folder.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    **flags: Any,
) -> None:
    """Serve a model to OpenAI clients, on a Ray of its own."""
    from deployments import embedded

    if name and flags["model"] not in (None, name):
        raise StartupError(f"two models are given: {name!r} and --model {flags['model']!r}")
    settings = read_settings(flags | {"model": name or flags["model"]})
    _check_port(host, port)
    model = resolve(settings)
    model.source.weight_files(progress=True)
    # Ray's workers import from the working directory first, where anything may lie.
    os.chdir("/")

    with contextlib.ExitStack() as stack:
        with _Loading(model.name) as progress:
            logs = stack.enter_context(embedded.running(settings, model, host, port, progress))
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{local}]:{port}" if ":" in local else f"http://{local}:{port}"
        _announce(model.name, url, str(logs))
        # Ray put in a handler of its own.
        signal.signal(signal.SIGTERM, _interrupt)
        while True:
            time.sleep(3600)


class _Loading(contextlib.AbstractContextManager[Any]):
    """A bar on a terminal, and a line at each quarter in a log."""

    def __init__(self, name: str) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._bar = Progress(console=self._console, transient=True)
        self._task = self._bar.add_task("Starting Ray", total=None)
        self._name, self._quarter = name, -1

    def __enter__(self) -> "_Loading":
        if self._console.is_terminal:
            self._bar.start()
        else:
            print("Starting Ray", file=sys.stderr)
        return self

    def __call__(self, done: int, total: int) -> None:
        self._bar.update(self._task, description="Loading weights", completed=done, total=total)
        if not self._console.is_terminal and 4 * done // total > self._quarter:
            self._quarter = 4 * done // total
            print(f"Loading weights: {done} of {total} tensors", file=sys.stderr)

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from error


def _announce(name: str, url: str, logs: str) -> None:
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


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise typer.Exit


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_of(name: str) -> str | None:
    """A setting's default as a user would type it, if it has one."""
    default = Settings.model_fields[name].default
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return None if default in (None, {}) or default is False else str(default)


def choices_of(name: str) -> tuple[str, ...]:
    annotation = Settings.model_fields[name].annotation
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def _option(name: str) -> inspect.Parameter:
    """Values stay text, so that a flag and a config key are read by the same code."""
    field, flag = Settings.model_fields[name], flag_of(name)
    kind: Any = str | None
    if field.annotation is bool:
        kind, flag = bool | None, f"{flag}/--no-{flag[2:]}"
    option = typer.Option(
        flag,
        help=field.description,
        show_default=default_of(name) or False,
        metavar=None if field.annotation is bool else "|".join(choices_of(name)) or "VALUE",
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


_own = list(inspect.signature(serve).parameters.values())[:-1]
serve.__signature__ = inspect.Signature([*_own, *map(_option, Settings.model_fields)])  # type: ignore[attr-defined]
app.command()(serve)


def main() -> None:
    for number in _SIGNALS:
        signal.signal(number, _interrupt)
    try:
        sys.exit(app(standalone_mode=False))
    except StartupError as error:
        print(f"octavo: {error}", file=sys.stderr)
        sys.exit(1)
    except typer.TyperException as error:
        print(f"octavo: {error.format_message()}", file=sys.stderr)
        sys.exit(2)
