"""`octavo replay`: serves the web page with a recording in it, or writes that page to a file."""

import asyncio
import socket
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from octavo.cli import options
from octavo.cli.startup import http_url, listen
from octavo.config.exposure import is_allowed_host, is_loopback
from octavo.config.settings import read_settings
from octavo.errors import StartupError
from octavo.web import recording
from octavo.web.page import Page, render

_EXPORT_MARK = b'<meta name="generator" content="octavo">'


def replay(
    file: Annotated[Path, Argument(metavar="FILE", help="A recording, as written by --record.")],
    host: options.Host = "127.0.0.1",
    port: options.Port = 8001,
    folder: Annotated[
        Path | None, Option("--export", metavar="DIR", help="Write a page that needs no server.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Allow an address other than loopback.")
    ] = False,
    allowed_hosts: Annotated[str | None, Option(help="Domain names to answer to: A,B.")] = None,
) -> None:
    """Play a recording in the browser."""
    page = render(recording.pack(file))
    if folder:
        print(f"Wrote {export(page, folder)}")
        return
    if not (is_loopback(host) or allow_unauthenticated):
        raise StartupError(
            f"anyone who reaches {host} could read the recording: "
            "give --allow-unauthenticated if that is meant"
        )
    hosts = read_settings({"allowed_hosts": allowed_hosts}, environ={}).allowed_hosts
    with listen(host, port) as listener:
        print(f"The replay is at {http_url(host, port)}/", flush=True)
        _serve_page(page, listener, (*hosts, host.lower()))


def export(page: Page, folder: Path) -> Path:
    """Writes the page as `folder/index.html`, which may replace only an earlier export."""
    index = folder / "index.html"
    try:
        if index.is_symlink() or (index.exists() and not _is_export(index)):
            raise StartupError(f"{index} exists and is not an exported replay; name another folder")
        folder.mkdir(parents=True, exist_ok=True)
        index.write_bytes(page.html.encode())
    except OSError as error:
        raise StartupError(f"cannot write {index}: {error.strerror}") from error
    return index


def _is_export(index: Path) -> bool:
    with index.open("rb") as file:
        return _EXPORT_MARK in file.read(200)


def _serve_page(page: Page, listener: socket.socket, allowed_hosts: tuple[str, ...]) -> None:
    """Serves the page at `/`, and nothing else, until the process is stopped."""
    from aiohttp import web

    async def answer(request: web.Request) -> web.Response:
        if not is_allowed_host(request.headers.get("Host", ""), allowed_hosts):
            raise web.HTTPForbidden(reason="This host is not in --allowed-hosts")
        return web.Response(text=page.html, content_type="text/html", headers=page.headers)

    async def serve() -> None:
        application = web.Application()
        application.router.add_get("/", answer)
        runner = web.AppRunner(application)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.Event().wait()

    asyncio.run(serve())
