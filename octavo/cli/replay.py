"""`octavo replay`: serves the web page with a recording in it, or writes that page to a file."""

import socket
import socketserver
import sys
import urllib.parse
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from octavo.cli import options
from octavo.cli.startup import http_url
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
    with ReplayServer(page, host, port, (*hosts, host.lower())) as server:
        print(f"The replay is at {server.url}", flush=True)
        server.serve_forever()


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


class ReplayServer(socketserver.ThreadingTCPServer):
    """An HTTP server that has one page, at `/`."""

    allow_reuse_address = daemon_threads = True

    def __init__(
        self, page: Page, host: str, port: int, allowed_hosts: tuple[str, ...] = ()
    ) -> None:
        self.allowed_hosts = allowed_hosts
        self.body, self.headers = page.html.encode(), page.headers
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
        self.url = http_url(host, self.server_address[1]) + "/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a browser may leave at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """Answers one request to a `ReplayServer`."""

    server: ReplayServer
    timeout = 60

    def do_GET(self) -> None:
        if not is_allowed_host(self.headers.get("Host", ""), self.server.allowed_hosts):
            return self.send_error(HTTPStatus.FORBIDDEN, "This host is not in --allowed-hosts")
        if urllib.parse.urlsplit(self.path).path != "/":
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(self.server.body)))
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.server.body)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, in place of the base class's line for each request."""
