"""`octavo route`, in front of local servers that record what they get."""

import asyncio
import contextlib
import json
import select
import socket
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvicorn
from typer.testing import CliRunner

from octavo.api.sglang_proxy import SglangProxy, Workers
from octavo.cli.main import app
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from tests.support.engines import eventually
from tests.support.live_server import BIN, Process, client_of, fetch
from tests.support.waiting import free_port


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(self.server.status, {"data": [{"id": self.server.url}]})

    def do_POST(self):
        worker, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        worker.got.append((self.path, body, self.headers))
        if worker.prefills:  # a real decode worker cannot answer before its prefill worker
            room = body["bootstrap_room"]
            eventually(
                lambda: any(
                    b["bootstrap_room"] == room for p in worker.prefills for _, b, _ in p.got
                )
            )
        if worker.hangs:
            select.select([self.connection], [], [], 20)
            worker.hung_up += 1
        elif body.get("stream") and worker.streams:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(b"data: one\n\n")
            assert worker.read_on.wait(20)
            self.wfile.write(b"data: two\n\n")
        else:
            self.answer(worker.status, {"id": worker.url})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def workers():
    """Two to prefill, and two to decode."""
    made = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(4)]
    for index, worker in enumerate(made):
        worker.url, worker.read_on = f"http://127.0.0.1:{worker.server_port}", threading.Event()
        worker.got, worker.status, worker.hangs, worker.hung_up = [], 200, False, 0
        worker.streams, worker.prefills = index > 1, []
        threading.Thread(target=worker.serve_forever, args=[0.01], daemon=True).start()
    yield made
    for worker in made:
        worker.shutdown()
        worker.server_close()


@contextlib.contextmanager
def proxy(prefill, decode, policies=("round_robin", "manual"), seconds=60, environ=None):
    listener, servers = socket.create_server(("127.0.0.1", 0)), []
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def main():
        ports = {worker.url: 9000 + index for index, worker in enumerate(prefill)}
        workers = Workers(ports, tuple(worker.url for worker in decode))
        settings = Settings(
            prefill_policy=policies[0], decode_policy=policies[1], request_timeout_s=seconds
        )
        made = SglangProxy(workers, settings, KeyStore(environ=environ or {}))
        loop = asyncio.get_running_loop()
        proxy.drain = lambda seconds: asyncio.run_coroutine_threadsafe(made.drain(seconds), loop)
        servers.append(uvicorn.Server(uvicorn.Config(made.app, log_config=None)))
        async with made.session:
            await servers[0].serve([listener])

    thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    thread.start()
    eventually(lambda: servers and servers[0].started)
    try:
        yield url
    finally:
        servers[0].should_exit = True
        thread.join(30)


def test_the_command_sends_each_request_to_both_workers_and_streams_the_decode_workers_answer(
    workers,
):
    prefill, other, decode, _ = workers
    port = free_port()
    flags = ["--prefill", prefill.url, 8998, "--decode", decode.url, "--prefill", other.url, "none"]
    with Process(BIN / "octavo", "route", *flags, "--port", port) as process:
        process.wait_for("octavo is ready")
        url, plain = f"http://127.0.0.1:{port}", {"text": "é", "priority": 1, "extra": [{}]}
        given = plain | {"smg_prefill_priority": 5, "smg_decode_priority": -2, "smg_other": 0}
        paths = ["/v1/chat/completions", "/v1/completions", "/generate", "/generate"]
        for path in paths:
            assert fetch(url + path, given, {"Authorization": "Bearer k"})[:2] == (
                200,
                {"id": decode.url},
            )
        assert [path for path, _, _ in decode.got] == paths
        assert all(
            headers["Authorization"] == "Bearer k" for _, _, headers in decode.got + other.got
        )
        bodies = {body["bootstrap_room"]: body for _, body, _ in decode.got}
        assert len(bodies) == 4 and all(2**32 < room < 2**63 for room in bodies)
        for worker, bootstrap in [(prefill, 8998), (other, None)]:
            assert len(worker.got) == 2
            for _, body, _ in worker.got:
                meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap}
                expected = plain | meeting | {"bootstrap_room": body["bootstrap_room"]}
                assert body == expected | {"priority": 5}
                assert bodies[body["bootstrap_room"]] == expected | {"priority": -2}

        with urllib.request.urlopen(f"{url}/generate", b'{"stream": true}') as stream:
            assert stream.headers.get_content_type() == "text/event-stream"
            assert stream.readline() == b"data: one\n"
            decode.read_on.set()
            assert stream.read() == b"\ndata: two\n\n"
        assert [model.id for model in client_of(url).models.list()] == [prefill.url]


def test_headers_choose_the_workers(workers):
    def decoded_by(url, **headers):
        named = {f"x-smg-{name.replace('_', '-')}": value for name, value in headers.items()}
        return fetch(f"{url}/generate", {}, named)[1]["id"]

    workers[2].prefills = workers[3].prefills = workers[:2]
    with proxy(workers[:2], workers[2:]) as url:
        first = [decoded_by(url, routing_key=str(key)) for key in range(24)]
        assert [decoded_by(url, routing_key=str(key)) for key in range(24)] == first
        assert len(set(first)) == 2 and len(workers[0].got) == 24
    with proxy(workers[:2], workers[2:], ["consistent_hashing"] * 2) as url:
        assert [decoded_by(url, target_worker="1") for _ in range(9)] == [workers[3].url] * 9
        assert len(workers[0].got) == 24


def test_the_client_gets_the_decode_workers_status_and_our_own_for_a_bad_body(workers):
    prefill, _, decode, _ = workers
    prefill.status = decode.status = 422
    with proxy([prefill], [decode]) as url:
        assert fetch(f"{url}/generate", {})[:2] == (422, {"id": decode.url})
        assert fetch(f"{url}/generate", b"[")[1]["error"]["code"] == "invalid_json"
        refusal = fetch(f"{url}/generate", {"smg_decode_priority": "high"})[1]["error"]
        assert refusal["param"] == "smg_decode_priority" and len(prefill.got) == 1
        prefill.status = 200
        status, report, _ = fetch(f"{url}/health_generate")
        assert (status, report["failed"]) == (503, [decode.url])


@pytest.mark.parametrize("failing", [0, 2], ids=["prefill", "decode"])
def test_when_one_worker_fails_the_other_is_closed_and_the_request_is_retried(workers, failing):
    broken, waiting = workers[failing], workers[2 - failing]
    broken.RequestHandlerClass = type(
        "Cut",
        (Handler,),
        {"do_POST": lambda _: eventually(lambda: len(waiting.got) > waiting.hung_up)},
    )
    waiting.hangs = True
    with proxy(workers[:1], workers[2:3]) as url:
        status, refusal, _ = fetch(f"{url}/generate", {})
        assert status == 502 and broken.url in refusal["detail"]
        assert eventually(lambda: waiting.hung_up == len(waiting.got)) and waiting.got
    broken.RequestHandlerClass, waiting.hangs = type("Cut", (Handler,), {"do_POST": id}), False
    with proxy(workers[:2], workers[2:], ["round_robin"] * 2) as url:
        assert [fetch(f"{url}/generate", {})[0] for _ in range(4)] == [200] * 4


def test_the_proxy_asks_for_its_key_or_checks_the_host(workers):
    with proxy(workers[:1], workers[2:3], environ={"OCTAVO_API_KEY": "k"}) as url:
        headers = {}, {"Authorization": "Bearer k"}
        assert [fetch(f"{url}/generate", {}, each)[0] for each in headers] == [401, 200]
    with proxy(workers[:1], workers[2:3]) as url:
        assert fetch(f"{url}/generate", {}, {"Host": "rebound.example"})[0] == 403


def test_a_stream_that_outlasts_the_grace_period_gets_an_error_event(workers):
    with (
        proxy(workers[:1], workers[2:3]) as url,
        urllib.request.urlopen(f"{url}/generate", b'{"stream": true}') as stream,
    ):
        assert proxy.drain(0).result() == 1 and fetch(f"{url}/health")[0] == 503
        first, last = stream.read().decode().split("data: ")[1:]
    workers[2].read_on.set()
    assert first.strip() == "one" and json.loads(last)["error"]["code"] == "shutting_down"


def test_a_timeout_or_a_client_that_leaves_closes_both_workers(workers):
    pair = workers[0], workers[2]
    for worker in pair:
        worker.hangs = True
    with proxy(pair[:1], pair[1:], seconds=0.5) as url:
        assert fetch(f"{url}/generate", {})[0] == 504
    with proxy(pair[:1], pair[1:]) as url:
        with pytest.raises(TimeoutError):
            urllib.request.urlopen(f"{url}/generate", b"{}", timeout=1)
        assert eventually(lambda: [worker.hung_up for worker in pair] == [2, 2])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--prefill http://a --decode http://b", "bootstrap port"),
        ("--prefill http://a 70000 --decode http://b", "'70000'"),
        ("--prefill a:30000 1 --decode http://b", "'a:30000' is not a URL"),
        ("--prefill http://a 1 --decode http://b --decode-policy sticky", "'manual'"),
    ],
)
def test_a_wrong_flag_is_named_in_the_error(flags, named):
    assert named in str(CliRunner().invoke(app, ["route", *flags.split()]).exception)
