"""`octavo chat`: a conversation in the terminal."""

import asyncio
import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import aiohttp

from octavo.clients.server import Server, error_of
from octavo.errors import StartupError, one_line

# A model must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(
    server: Server, options: dict[str, Any], system: str | None, prompt: str | None
) -> None:
    """With no prompt, each line of input is a turn."""
    served = asyncio.run(server.first_model())
    options = {"model": served} | {
        key: value for key, value in options.items() if value is not None
    }
    interactive = prompt is None and sys.stdin.isatty()
    if interactive:
        _show(f"{options['model']}. /clear starts anew, Ctrl-C stops an answer, Ctrl-D leaves.\n")
    opening = [{"role": "system", "content": system}] if system else []
    history = list(opening)
    for line in _lines(interactive) if prompt is None else [prompt]:
        if prompt is None and line.strip() == "/clear":
            history = list(opening)
            continue
        asked = [*history, {"role": "user", "content": line}]
        said: list[str] = []
        try:
            asyncio.run(_stream(server, options | {"messages": asked}, said))
        except KeyboardInterrupt:
            if not interactive:
                raise
        except StartupError as error:
            if not interactive:
                raise
            _show(f"octavo: {error}\n", aside=True)
            continue
        print(flush=True)
        history = [*asked, {"role": "assistant", "content": "".join(said)}]


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if interactive else "")).strip():
                yield line


async def _stream(server: Server, body: dict[str, Any], said: list[str]) -> None:
    url, thinking = server.url("/v1/chat/completions"), False
    try:
        async with (
            server.session() as session,
            session.post(url, json=body | {"stream": True}) as r,
        ):
            if r.status != 200:
                raise StartupError(error_of(await r.json(content_type=None))[1])
            async for line in r.content:
                if line.strip() == b"data: [DONE]":
                    return
                event = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "error" in event:
                    raise StartupError(error_of(event)[1])
                for delta in (choice["delta"] for choice in event.get("choices", ())):
                    if thought := delta.get("reasoning_content"):
                        _show(thought, aside=(thinking := True))
                    if text := delta.get("content"):
                        _show("\n" * thinking, aside=True)
                        _show(text, aside=(thinking := False))
                        said.append(text)
    except (aiohttp.ClientError, ValueError) as error:
        raise StartupError(f"{url} failed: {one_line(error)}") from None
    raise StartupError(f"{url} broke off its answer")


def _show(text: str, aside: bool = False) -> None:
    """Only the answer goes to standard output, so that it can be piped."""
    stream, text = sys.stderr if aside else sys.stdout, _CONTROL.sub("", text)
    stream.write(f"\x1b[2m{text}\x1b[0m" if aside and stream.isatty() else text)
    stream.flush()
