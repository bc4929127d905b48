"""Sends a batch's requests, and retries those that a busy or restarting server does not answer."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterator

import aiohttp

from octavo.cli.batch.jsonl import Json
from octavo.cli.batch.rows import Row
from octavo.cli.http_client import Server, error_of
from octavo.errors import StartupError, one_line

_MAX_ATTEMPTS = 4  # at a request that the server loses
_MAX_DOWNTIME_SECONDS = 120


async def send_all(
    server: Server, rows: Iterator[Row], concurrency: int, record: Callable[[Row, Json], None]
) -> None:
    """Passes each row to `record`, with its output line, as soon as it is answered or fails."""

    async def worker() -> None:
        for row in rows:
            if row.problem:
                error = {"code": "invalid_line", "message": f"line {row.line}: {row.problem}"}
                record(row, row.output_line(None, error))
            else:
                record(row, await _send(server, session, row))

    async with server.session() as session:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def _send(server: Server, session: aiohttp.ClientSession, row: Row) -> Json:
    """Returns the row's output line. Raises if the server is down or refuses the key."""
    lost = 0
    while True:
        try:
            async with session.post(server.url(row.path), json=row.body) as response:
                status, body = response.status, await response.text(errors="replace")
                request_id = response.headers.get("X-Request-Id")
        except aiohttp.ClientError as failure:
            status, body, request_id = 503, one_line(failure), None
        if status == 401:
            raise StartupError("the server no longer takes the API key")
        if status == 429:
            await asyncio.sleep(1)
            continue
        if status in (502, 503, 504):
            await _wait_for_health(server, session)
            lost += 1
            if lost < _MAX_ATTEMPTS:
                continue
        with contextlib.suppress(ValueError):
            body = json.loads(body)
        error = None
        if status != 200 or not isinstance(body, dict):
            code, message = error_of(body)
            error = {"code": code or str(status), "message": message}
        reply = {"status_code": status, "request_id": request_id, "body": body}
        return row.output_line(reply, error)


async def _wait_for_health(server: Server, session: aiohttp.ClientSession) -> None:
    deadline = time.monotonic() + _MAX_DOWNTIME_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(1)
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get(server.url("/health")) as response:
                if response.status < 500:
                    return
    raise StartupError(f"{server.url('')} is down; run the same command again to go on")
