"""A model hub on loopback with one gated model, whose weights take as long as is asked."""

import contextlib
import hashlib
import json
import secrets
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME = "gated/model"
_COMMIT, _PIECES = "c" * 40, 200


class Hub(ThreadingHTTPServer):
    def __init__(self, folder: Path, seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path for path in folder.iterdir() if path.is_file()}
        self.seconds, self.token = seconds, f"hf_{secrets.token_hex(16)}"
        self.downloads: list[str] = []
        self.lists_commits = True  # some mirrors give a commit's files and nothing else of it

    def variables(self, cache: str) -> dict[str, str]:
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_TOKEN": self.token,
            "HF_HUB_CACHE": cache,
            "HF_HUB_OFFLINE": "0",
        }


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_HEAD(self) -> None:
        self._answer()

    def do_GET(self) -> None:
        name, content = self._answer()
        self.server.downloads.append(name)
        size = -(-len(content) // _PIECES) or 1
        for start in range(0, len(content), size):
            self.wfile.write(content[start : start + size])
            time.sleep(self.server.seconds / _PIECES * name.endswith(".safetensors"))

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def _answer(self) -> tuple[str, bytes]:
        path, files = self.path.partition("?")[0], self.server.files
        name, status, content = path.rpartition("/")[2], 200, b""
        if self.headers["Authorization"] != f"Bearer {self.server.token}":
            status = 401
        elif path.startswith("/api/") and _COMMIT in path and not self.server.lists_commits:
            status = 404
        elif path.startswith(f"/api/models/{NAME}/tree/"):
            sizes = {name: file.stat().st_size for name, file in files.items()}
            tree = [
                {"type": "file", "path": n, "size": s, "oid": _tag(n)} for n, s in sizes.items()
            ]
            content = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in files]
            content = json.dumps({"id": NAME, "sha": _COMMIT, "siblings": siblings}).encode()
        elif name in files:
            content = files[name].read_bytes()
        else:
            status = 404
        self.send_response(status)
        if status == 401:
            self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{_tag(name)}"')
        self.send_header("X-Repo-Commit", _COMMIT)
        self.end_headers()
        return name, content


def _tag(name: str) -> str:
    return hashlib.sha1(name.encode()).hexdigest()


@contextlib.contextmanager
def hub(folder: Path, seconds: float = 0) -> Iterator[Hub]:
    with Hub(folder, seconds) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
