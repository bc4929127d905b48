"""A stand-in server for the client commands."""

import http.server
import json
import threading

import pytest

from tests.support.cli import Batch


class EchoHandler(http.server.BaseHTTPRequestHandler):
    """Answers with the request and a serial number, or refuses a body that has `refuse`."""

    def do_GET(self):
        self._reply(200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.received.append(body)
            serial = len(self.server.received)
        if refusal := body.get("refuse") or self.server.refusal:
            self._reply(400, {"error": {"message": refusal}})
        else:
            self._reply(200, {"serial": serial, "path": self.path, "request": body})

    def log_message(self, *arguments):
        pass

    def _reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def echo():
    """A server whose answers show which request they are for."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EchoHandler) as server:
        server.url, server.lock = f"http://127.0.0.1:{server.server_port}", threading.Lock()
        server.model, server.refusal, server.received = "first", None, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def batch(echo, tmp_path):
    """`octavo batch` against `echo`."""
    return Batch(echo.url, tmp_path)
