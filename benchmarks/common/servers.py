"""Starts servers, and runs loads on them over HTTP."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sysconfig
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common.workloads import Result, summarise
from octavo.cli.bench.driver import Target, drive
from octavo.cli.bench.workloads import Load
from octavo.cli.http_client import Server
from tests.support.waiting import free_port

OCTAVO = [str(Path(sysconfig.get_path("scripts"), "octavo")), "serve"]
_START_SECONDS = 900


def measure_url(url: str, model: str, loads: list[Load], **fields: Any) -> list[Result]:
    """Measures a running server on each load. `fields` are added to every request."""
    target = Target(Server(url), fields | {"model": model})
    return [summarise(asyncio.run(drive(target, load))) for load in loads]


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


@contextlib.contextmanager
def stream_beside(url: str) -> Iterator[Callable[[], float]]:
    """Keeps a stream open. Yields a function for its longest gap, in ms, since the last call."""
    body = {"prompt": "Once", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
    arrivals: list[float] = []
    leaving = threading.Event()

    def read() -> None:
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as lines:
            for _ in itertools.takewhile(lambda _: not leaving.is_set(), lines):
                arrivals.append(time.perf_counter())

    def longest_gap() -> float:
        time.sleep(0.5)
        times, arrivals[:-1] = [*arrivals, time.perf_counter()], []
        return 1e3 * max((b - a for a, b in itertools.pairwise(times)), default=0)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            longest_gap()
            yield longest_gap
        finally:
            leaving.set()
        reading.result()


def measure_command(command: list[str], model: str, loads: list[Load]) -> list[Result]:
    """Starts a server and measures it. The first load is a warm-up, and a pause follows it."""
    with serving(command) as (url, _):
        warming = measure_url(url, model, loads[:1])
        time.sleep(3)
        return warming + measure_url(url, model, loads[1:])


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[tuple[str, int]]:
    """Runs a server that takes --port and answers /health. Yields its URL and process id."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.5)
            yield url, process.pid
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def _healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
