"""`octavo batch`: a file in OpenAI's batch format, run against a server."""

import asyncio
import codecs
import contextlib
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import aiohttp

from octavo.clients.ledger import ID_PREFIX, Ledger
from octavo.clients.server import Server, error_of
from octavo.errors import StartupError, one_line

Json = dict[str, Any]
LOW_PRIORITY = 100
_ATTEMPTS = 4  # at a request that the server loses
_PATIENCE_SECONDS = 120  # for a server that is down


class _Job(NamedTuple):
    head: Json  # of its line of output
    path: str
    body: Json


async def run_batch(
    server: Server, source: Path, out: Path, concurrency: int, progress: Callable[[int, int], None]
) -> tuple[int, int]:
    """Returns how many lines of `out` are answers, and how many errors."""
    try:
        with source.open("rb") as file:
            if out.exists() and out.samefile(source):
                raise StartupError(f"{out} is both the input and the output")
            await server.first_model()
            with Ledger.open(out) as ledger:
                total = 0
                if file.seekable():
                    total = sum(bool(raw.strip()) for raw in file)
                    file.seek(0)

                def report() -> None:
                    if total:
                        progress(min(ledger.answered + ledger.failed, total), total)

                await _work(server, _jobs(file, ledger), ledger, concurrency, report)
                return ledger.answered, ledger.failed
    except OSError as error:
        raise StartupError(one_line(error)) from None


async def _work(
    server: Server, jobs: Iterator[_Job], ledger: Ledger, count: int, report: Callable[[], None]
) -> None:
    async def worker() -> None:
        for job in jobs:
            ledger.write(job.head | await _answer(server, session, job))
            report()

    report()
    async with server.session() as session:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(count):
                    group.create_task(worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


def _jobs(file: BinaryIO, ledger: Ledger) -> Iterator[_Job]:
    """Those still to do. A bad line gets its error line on the way."""
    for number, raw in enumerate(file, 1):
        if not (raw := raw.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        # A line that has no custom_id of its own is known by its place and its text.
        head = {"id": _line_id(b"%d %b" % (number, raw)), "custom_id": None}
        try:
            line = _read(raw)
            own_id = _line_id(json.dumps(line["custom_id"]).encode())
            if not ledger.first_sight(own_id):
                raise ValueError(f"an earlier line has the custom_id {line['custom_id']!r}")
            head = {"id": own_id, "custom_id": line["custom_id"]}
            job = _Job(head, *_request(line))
        except ValueError as error:
            if not ledger.has(str(head["id"])):
                problem = {"code": "invalid_line", "message": f"line {number}: {error}"}
                ledger.write(head | {"response": None, "error": problem})
        else:
            if not ledger.has(own_id):
                yield job


def _line_id(key: bytes) -> str:
    return ID_PREFIX + hashlib.blake2b(key, digest_size=16).hexdigest()


def _read(raw: bytes) -> Json:
    try:
        line = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(line, dict) or type(line.get("custom_id")) not in (str, int):
        raise ValueError("it should be an object with a custom_id")
    return line


def _request(line: Json) -> tuple[str, Json]:
    path, body = line.get("url"), line.get("body")
    if str(line.get("method") or "POST").upper() != "POST":
        raise ValueError("method should be POST")
    if not (isinstance(path, str) and re.fullmatch(r"/v1(/\w+)+", path, re.ASCII)):
        raise ValueError("url should be a path such as /v1/chat/completions")
    if not isinstance(body, dict):
        raise ValueError("body should be an object")
    priority = LOW_PRIORITY if body.get("priority") is None else body["priority"]
    return path, body | {"priority": priority, "stream": False}


async def _answer(server: Server, session: aiohttp.ClientSession, job: _Job) -> Json:
    """What is wrong with the server is no answer: the run stops, and can be started again."""
    lost = 0
    while True:
        try:
            async with session.post(server.url(job.path), json=job.body) as response:
                status, body = response.status, await response.text(errors="replace")
                request_id = response.headers.get("X-Request-Id")
        except aiohttp.ClientError as error:
            status, body, request_id = 503, one_line(error), None
        if status == 401:
            raise StartupError("the server no longer takes the API key")
        if status == 429:
            await asyncio.sleep(1)
            continue
        if status in (502, 503, 504):
            await _wait_for_health(server, session)
            if (lost := lost + 1) < _ATTEMPTS:
                continue
        with contextlib.suppress(ValueError):
            body = json.loads(body)
        code, message = error_of(body) if status != 200 else (None, "")
        return {
            "response": {"status_code": status, "request_id": request_id, "body": body},
            "error": None if status == 200 else {"code": code or str(status), "message": message},
        }


async def _wait_for_health(server: Server, session: aiohttp.ClientSession) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(1)
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get(server.url("/health")) as response:
                if response.status < 500:
                    return
    raise StartupError(f"{server.url('')} is down; run the same command again to go on")
