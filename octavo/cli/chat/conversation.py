"""Runs the conversation of `octavo chat`: keeps its history, and streams each answer."""

import asyncio
import base64
import contextlib
import json
import mimetypes
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from octavo.cli import text_input
from octavo.cli.http_client import Server, error_of
from octavo.cli.terminal import brief, without_controls
from octavo.errors import StartupError, as_startup_error, one_line

_CUT_SHORT = {
    "length": "the answer was cut short by --max-tokens or by the model's context length",
    "abort": "the answer was aborted on the server",
}


def converse(
    server: Server,
    options: dict[str, Any],
    system: str | None,
    prompt: str | None,
    all_input: bool = False,
    image_files: Sequence[Path] = (),
) -> None:
    """Sends each turn with the conversation so far, and prints the answers as they arrive.

    The only turn is `prompt`, followed by standard input if `all_input` is set. With neither, each
    line of standard input is a turn. The images go with the first turn, and again after `/clear`.
    """
    images = list(map(_image_part, image_files))
    system = text_input.argument(system, "--system")
    prompt = text_input.argument(prompt, "the prompt")
    given = {name: value for name, value in options.items() if value is not None}
    options = {"model": asyncio.run(server.first_model())} | given
    if all_input:
        prompt = text_input.with_all_input(prompt)
    elif prompt is not None and text_input.input_is_redirected():
        _note("standard input is not sent with a prompt unless you add --stdin")
    interactive = prompt is None and sys.stdin.isatty()
    turns: Iterable[str]
    if interactive:
        _show(f"{options['model']}. /clear starts anew, Ctrl-C stops an answer, Ctrl-D leaves.\n")
        turns = text_input.typed_turns()
    else:
        turns = text_input.piped_turns() if prompt is None else [prompt]
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    history = list(opening)
    for turn in turns:
        if prompt is None and turn.strip() == "/clear":
            history = list(opening)
            continue
        is_first = history == opening
        content = [*images, {"type": "text", "text": turn}] if images and is_first else turn
        messages = [*history, {"role": "user", "content": content}]
        pieces: list[str] = []
        finish_reason = None
        try:
            finish_reason = asyncio.run(_stream(server, options | {"messages": messages}, pieces))
        except KeyboardInterrupt:
            if not interactive:
                raise
        except StartupError as error:
            if not interactive:
                raise
            _note(f"{error} (this turn is left out of the conversation)")
            continue
        print(flush=True)
        if finish_reason in _CUT_SHORT:
            _note(_CUT_SHORT[finish_reason])
        history = [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _image_part(file: Path) -> dict[str, Any]:
    with as_startup_error(f"cannot read the image {file}", OSError):
        data = base64.b64encode(file.expanduser().read_bytes()).decode()
    url = f"data:{mimetypes.guess_type(file)[0] or 'image/png'};base64,{data}"
    return {"type": "image_url", "image_url": {"url": url}}


async def _stream(server: Server, body: dict[str, Any], pieces: list[str]) -> str | None:
    """Prints one answer and adds its text to `pieces`. Returns its finish reason."""
    url, thinking, finish_reason = server.url("/v1/chat/completions"), False, None
    try:
        async with (
            server.session() as session,
            session.post(url, json=body | {"stream": True}) as response,
        ):
            if response.status != 200:
                refusal = await response.text(errors="replace")
                with contextlib.suppress(ValueError):
                    refusal = json.loads(refusal)
                raise StartupError(brief(error_of(refusal or f"HTTP {response.status}")[1]))
            async for line in response.content:
                if line.strip() == b"data: [DONE]":
                    return finish_reason
                event = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "error" in event:
                    raise StartupError(brief(error_of(event)[1]))
                for choice in event.get("choices", ()):
                    finish_reason = choice.get("finish_reason") or finish_reason
                    if thought := choice["delta"].get("reasoning_content"):
                        _show(thought, aside=True)
                        thinking = True
                    if text := choice["delta"].get("content"):
                        if thinking:
                            _show("\n", aside=True)
                            thinking = False
                        _show(text)
                        pieces.append(text)
    except (aiohttp.ClientError, ValueError) as error:
        raise StartupError(f"{url} failed: {one_line(error)}") from None
    raise StartupError(f"{url} broke off its answer")


def _note(message: str) -> None:
    """Prints a remark of octavo's own, apart from the answer."""
    _show(f"octavo: {message}\n", aside=True)


def _show(text: str, aside: bool = False) -> None:
    """Prints text. Only the answer goes to standard output, so that it can be piped."""
    stream, text = sys.stderr if aside else sys.stdout, without_controls(text)
    stream.write(f"\x1b[2m{text}\x1b[0m" if aside and stream.isatty() else text)
    stream.flush()
