"""The `octavo` command."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import octavo
from deployments import local_cluster
from octavo.config.api_keys import VARIABLE, KeyStore
from octavo.config.embedding_model import resolve_embedding
from octavo.config.exposure import check_exposure, is_loopback
from octavo.config.flags import join_adapters, takes_settings
from octavo.config.served_model import resolve
from octavo.config.settings import Settings, read_settings
from octavo.engine.config import KERNELS_NEED
from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource
from octavo.models.lora.config import adapter_weights
from octavo.observability.files import prepare, prepare_recording

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Url = Annotated[str, typer.Option(help="Where the server is.")]
ClientKey = Annotated[str | None, typer.Option(envvar=VARIABLE, help="The server's API key.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]
ServerKey = Annotated[
    str | None, typer.Option(help=f"The key that clients must send, if not {VARIABLE}.")
]
Unauthenticated = Annotated[
    bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback with no key.")
]
AllowedHosts = Annotated[
    str | None, typer.Option(help="Domain names that requests may use, with commas.")
]
_LOCAL = "http://127.0.0.1:8000"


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
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ServerKey = None,
    **flags: Any,
) -> None:
    """Serve a model to OpenAI clients, on a Ray of its own."""
    # There is nothing to clean up yet, and Python would wait for a download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if name and flags["model"] not in (None, name):
        raise StartupError(f"two models are given: {name!r} and --model {flags['model']!r}")
    if api_key is not None:
        _restart_without_key(api_key, flags["api_key_file"])
    settings = read_settings(_given(flags | {"model": name or flags["model"]}))
    if note := settings.note:
        print(note, file=sys.stderr)
    settings = _for_address(host, port, settings)
    if settings.record:
        prepare_recording(settings.record)
    if settings.request_log:
        prepare(settings.request_log, "request_log")
    models = [resolve(each) for each in settings.each_model()]
    if embedding := resolve_embedding(settings):
        embedding.weight_files(progress=True)
    for model in models:
        for adapter, source in model.adapters.items():
            adapter_weights(adapter, source, progress=True)
        for source in filter(None, (model.source, model.draft)):
            source.weight_files(progress=True)

    with contextlib.ExitStack() as stack:
        with _progress("Starting Ray", "Loading weights") as progress:
            graph = local_cluster.serving(settings, models, embedding, host, port, progress)
            running = stack.enter_context(graph)
        url, report = _reach(host, port, running.logs)
        names = [name for model in models for name in (model.name, *model.adapters)]
        _announce(", ".join(names), url, report["runtime"], settings.embedding_model)
        running.wait()


@app.command()
def route(
    prefill: Annotated[
        list[str],
        typer.Option(metavar="URL BOOTSTRAP_PORT", help="A prefill worker. The port may be none."),
    ],
    decode: Annotated[list[str], typer.Option(metavar="URL", help="A decode worker.")],
    ports: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    prefill_policy: Annotated[str | None, typer.Option(help="By default round_robin.")] = None,
    decode_policy: Annotated[str | None, typer.Option(help="By default manual.")] = None,
    request_timeout_s: Annotated[str | None, typer.Option(help="By default 1800.")] = None,
    shutdown_grace_s: Annotated[str | None, typer.Option(help="By default 25.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ServerKey = None,
    allow_unauthenticated: Unauthenticated = False,
    allowed_hosts: AllowedHosts = None,
    allowed_origins: Annotated[str | None, typer.Option(help="Web origins, with commas.")] = None,
    api_key_file: Annotated[str | None, typer.Option(help="A file of keys, one a line.")] = None,
) -> None:
    """Route between prefill and decode workers of SGLang's that already run."""
    from octavo.api.sglang_proxy import Workers

    if api_key is not None:
        _restart_without_key(api_key, api_key_file)
    given = {
        "prefill_policy": prefill_policy,
        "decode_policy": decode_policy,
        "request_timeout_s": request_timeout_s,
        "shutdown_grace_s": shutdown_grace_s,
        "allow_unauthenticated": allow_unauthenticated,
        "allowed_hosts": allowed_hosts,
        "allowed_origins": allowed_origins,
        "api_key_file": api_key_file,
    }
    settings = read_settings(_given(given), {})
    if len(ports := ports or []) != len(prefill):
        raise StartupError("each --prefill takes a URL and a bootstrap port")
    workers = Workers(
        dict(zip(map(_worker_url, prefill), map(_bootstrap_port, ports), strict=True)),
        tuple(dict.fromkeys(map(_worker_url, decode))),
        settings.prefill_policy,
        settings.decode_policy,
        settings.request_timeout_s,
    )
    settings = _for_address(host, port, settings)
    with local_cluster.routing(workers, settings, host, port) as running:
        counts = f"{len(workers.prefill)} prefill and {len(workers.decode)} decode worker(s)"
        url, _ = _reach(host, port, running.logs)
        print(f"octavo is ready at {url}/v1 with {counts}", flush=True)
        running.wait()


@app.command()
def quantize(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or an empty folder.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Write a model as a compressed-tensors FP8 checkpoint."""
    from octavo.models.quantization.export import (
        export_fp8,  # only what handles weights imports torch
    )

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    with _progress(f"Reading {name}", "Quantising") as progress:
        export_fp8(ModelSource(name, revision), out, progress)
    print(f"Wrote {out}")


@app.command()
def chat(
    prompt: Annotated[str | None, typer.Argument(help="Ask only this, and leave.")] = None,
    url: Url = _LOCAL,
    api_key: ClientKey = None,
    model: Annotated[str | None, typer.Option(help="By default the server's first.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="For each answer.")] = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Send all of standard input, after the prompt if any.")
    ] = False,
) -> None:
    """Talk to a running server."""
    from octavo.cli.chat import converse  # aiohttp would slow the other commands' start
    from octavo.cli.http_client import Server

    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    converse(Server(url, api_key), options, system, prompt, stdin)


@app.command()
def batch(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="JSON Lines: rows with prompt or messages, or OpenAI's batch format."
        ),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="If it exists, the run resumes.")],
    url: Url = _LOCAL,
    api_key: ClientKey = None,
    model: Annotated[
        str | None, typer.Option(help="For rows that name none. By default the server's first.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For rows with no limit.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests at once.")] = 32,
) -> None:
    """Run a file of requests against a running server, at low priority."""
    from octavo.cli.batch.rows import Defaults
    from octavo.cli.batch.run import EXIT_ROWS_FAILED, run_batch
    from octavo.cli.http_client import Server

    server, defaults = Server(url, api_key), Defaults(model, max_tokens)
    with _progress("Reading the input", "Running", "requests") as progress:
        totals = run_batch(server, source, out, defaults, concurrency, progress, _warn)
    print(f"{out} has {totals.answers} answers and {totals.errors} errors")
    if totals.errors:
        _warn("the same command tries the failed rows again")
        raise typer.Exit(EXIT_ROWS_FAILED)


@app.command()
def bench(
    url: Url = _LOCAL,
    api_key: ClientKey = None,
    model: Annotated[str | None, typer.Option(help="By default the server's first.")] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="solo, chat, long or prefix. By default all.")
    ] = None,
    rate: Annotated[
        list[str] | None, typer.Option(help="A sweep over requests a second, such as 1,2,4.")
    ] = None,
    requests: Annotated[int | None, typer.Option(min=1, max=100_000, help="In each run.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions.")] = False,
    extra: Annotated[str, typer.Option(metavar="JSON", help="Fields for every body.")] = "{}",
    seed: Annotated[int | None, typer.Option(help="Of the prompts, which are else new.")] = None,
    report: Annotated[Path | None, typer.Option("--json", help="Write the figures here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a .png, .svg or .pdf here.")] = None,
) -> None:
    """Measure any server that speaks OpenAI's API."""
    from octavo.cli.bench import driver, figures, run
    from octavo.cli.http_client import Server

    planned, fields = run.plan(workload or [], rate or [], requests, seed), run.read_fields(extra)
    run.check_outputs(report, plot)
    server = Server(url, api_key)
    model = model or asyncio.run(server.first_model())
    with _progress("Warming up", "Measuring", "requests") as progress:
        target = driver.Target(server, {"model": model} | fields, chat)
        runs, failure = asyncio.run(run.measure(target, planned, progress))
    if runs:
        Console().print(figures.table_of(runs))
        run.save(runs, model, report, plot)
    for each in runs:
        if each.failed:
            _warn(f"{each.name}: {each.failed} failed, the first with {each.first_error!r}")
        if each.cut_short:
            _warn(f"{each.name}: {each.cut_short} answers were shorter than was asked for")
    if failure:
        raise StartupError(failure)


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Written by --record.")],
    host: Host = "127.0.0.1",
    port: Port = 8001,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a page that needs no server.")
    ] = None,
    allow_unauthenticated: Unauthenticated = False,
    allowed_hosts: AllowedHosts = None,
) -> None:
    """Play a recording in the browser."""
    from octavo.cli import replay
    from octavo.web import page, recording

    player = page.render(recording.pack(file))
    if export:
        print(f"Wrote {replay.export(player, export)}")
        return
    if not (is_loopback(host) or allow_unauthenticated):
        raise StartupError(
            f"anyone who reaches {host} could read the recording: "
            "give --allow-unauthenticated if that is meant"
        )
    hosts = read_settings({"allowed_hosts": allowed_hosts}, {}).allowed_hosts
    with replay.ReplayServer(player, host, port, (*hosts, host.lower())) as server:
        print(f"The replay is at {server.url}", flush=True)
        server.serve_forever()


@app.command(hidden=True)
def exports(file: Path) -> None:
    """Print an env file as shell commands, for cluster/environment.sh."""
    from octavo.config.env_file import shell_exports

    print(shell_exports(file))


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, with paths made absolute, since replicas run in another folder."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name in filter(given.get, ("api_key_file", "admin_key_file", "record", "request_log")):
        given[name] = str(Path(given[name]).expanduser().absolute())
    return given


def _restart_without_key(key: str, file: str | None) -> None:
    """Ray records its driver's command line for its dashboard, and `ps` shows it to anyone."""
    if file or not key.strip():
        raise StartupError("give --api-key or --api-key-file" if file else "--api-key is empty")
    kept, arguments = [], iter(sys.orig_argv[1:])
    for argument in arguments:
        if argument == "--api-key":
            next(arguments)
        elif not argument.startswith("--api-key="):
            kept.append(argument)
    os.execve(sys.executable, [sys.executable, *kept], os.environ | {VARIABLE: key})


def _worker_url(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise StartupError(f"{url!r} is not a URL such as http://HOST:PORT")


def _bootstrap_port(word: str) -> int | None:
    if word.lower() == "none":
        return None
    if not (word.isdecimal() and 0 < int(word) < 65536):
        raise StartupError(f"{word!r} is not a bootstrap port")
    return int(word)


def _for_address(host: str, port: int, settings: Settings) -> Settings:
    """Checks that the server may listen there, and lets requests use the host's own name."""
    keys = KeyStore(settings.api_key_file, settings.admin_key_file)
    check_exposure(host, keys.required, settings.allow_unauthenticated)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from error
    if keys.required and not settings.allowed_hosts:  # any name may be used
        return settings
    return settings.model_copy(update={"allowed_hosts": (*settings.allowed_hosts, host.lower())})


@contextlib.contextmanager
def _progress(
    before: str, during: str, unit: str = "tensors"
) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line at each quarter in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(before, total=None)
            yield lambda done, total: bar.update(
                task, description=during, completed=done, total=total
            )
        return
    quarters: set[int] = set()

    def log(done: int, total: int) -> None:
        if (quarter := 4 * done // total) not in quarters:
            quarters.add(quarter)
            print(f"{during}: {done} of {total} {unit}", file=sys.stderr)

    print(before, file=sys.stderr)
    yield log


def _reach(host: str, port: int, logs: Path) -> tuple[str, Any]:
    """Asks as a client would, since the proxy learns of the graph a moment after it is up."""
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{local}]' if ':' in local else local}:{port}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while True:
        try:
            with opener.open(f"{url}/health", timeout=10) as response:
                report = json.load(response)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(f"{url}/health does not answer ({error}); see {logs}") from error
            time.sleep(0.1)
    print(f"Logs are in {logs}", file=sys.stderr)
    return url, report


def _announce(name: str, url: str, runtime: Any, embedding: str | None) -> None:
    how = "no generator until the first request"
    if runtime:
        native = runtime["backend"] == "native"
        parts = "{device}, {backend} back end, ", "{kernels} kernels, " * native
        how = "".join([*parts, "quantization {quantization}"]).format(**runtime)
        if native and runtime["kernels"] == "reference":
            _warn(f"running on the slow reference ops. {KERNELS_NEED[runtime['device']]}")
    beside = f", and {embedding} for embeddings" if embedding else ""
    print(f"octavo is ready at {url}/v1 with {name} ({how}){beside}", flush=True)


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    try:
        sys.exit(app(join_adapters(sys.argv[1:]), standalone_mode=False))
    except StartupError as error:
        print(f"octavo: {error}", file=sys.stderr)
        sys.exit(1)
    except typer.TyperException as error:
        print(f"octavo: {error.format_message()}", file=sys.stderr)
        sys.exit(2)
