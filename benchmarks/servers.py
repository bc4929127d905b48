"""Contestants that are reached over HTTP."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import aiohttp

from benchmarks.workloads import TEMPERATURE, TOP_P, Job, Load, Result, Trace, summarise

OCTAVO = [str(Path(sysconfig.get_path("scripts"), "octavo")), "serve"]
_START_SECONDS = 900


def measure_url(url: str, model: str, loads: list[Load]) -> list[Result]:
    return [summarise(asyncio.run(_drive(url, model, load))) for load in loads]


def measure_command(command: list[str], model: str, loads: list[Load]) -> list[Result]:
    with serving(command) as (url, _):
        return measure_url(url, model, loads)


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[tuple[str, int]]:
    """Runs a server that takes --port and answers /health. Gives its URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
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


async def _drive(url: str, model: str, load: Load) -> list[Trace]:
    jobs = iter(load.jobs)
    # Some servers close an idle connection just as it is reused.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    timeout = aiohttp.ClientTimeout(total=1800)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

        async def stream() -> list[Trace]:
            return [await _complete(session, url, model, job) for job in jobs]

        streams = await asyncio.gather(*(stream() for _ in range(load.streams)))
    return [trace for traces in streams for trace in traces]


async def _complete(session: aiohttp.ClientSession, url: str, model: str, job: Job) -> Trace:
    body = {
        "model": model,
        "prompt": job.text,
        "max_tokens": job.max_tokens,
        "temperature": TEMPERATURE,
        "top_p": TOP_P,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    trace = Trace(job, time.perf_counter())
    async with session.post(f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line[6:])
            if "error" in event:
                raise RuntimeError(f"{url} failed a request: {event['error']}")
            if any(choice["text"] or choice.get("finish_reason") for choice in event["choices"]):
                trace.arrivals.append(time.perf_counter())
            if usage := event.get("usage"):
                trace.tokens = usage["completion_tokens"]
    return trace
