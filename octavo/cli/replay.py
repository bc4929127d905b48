"""Hands out the page with a recording in it: from a small server, or as a file."""

import socket
import socketserver
import sys
import urllib.parse
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from octavo.config.exposure import is_allowed_host
from octavo.errors import StartupError
from octavo.web.page import Page

_OURS = b'<meta name="generator" content="octavo">'


def export(page: Page, folder: Path) -> Path:
    """Writes one file, and replaces none but an earlier export."""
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
        return _OURS in file.read(200)


class ReplayServer(socketserver.ThreadingTCPServer):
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
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a browser may leave at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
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
        """One page is not worth a log."""
