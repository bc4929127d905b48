"""Reads the UTF-8 text that users give to the clients: files, arguments and standard input."""

import contextlib
import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

from octavo.errors import StartupError

BOM = "\ufeff"
# Python keeps an undecodable byte as a lone surrogate. No text holds a NUL; UTF-16 is full of them.
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


def read_lines(file: BinaryIO, name: str) -> Iterator[str]:
    """Yields each line with its LF, CRLF or CR. Leaves `file` open."""
    text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
    try:
        for number, line in enumerate(text, 1):
            _require_utf8(line, f"line {number} of {name}")
            yield line
    finally:
        if not file.closed:
            text.detach()


def _require_utf8(text: str, name: str) -> None:
    """Refuses text that was decoded from anything but UTF-8."""
    if _NOT_TEXT.search(text):
        raise StartupError(
            f"{name} is not UTF-8 text. Save it with the encoding UTF-8, "
            'not UTF-16 ("Unicode") or Windows-1252 ("ANSI")'
        )


def argument(text: str | None, name: str) -> str | None:
    """Checks text from the command line, which may be a file's, as in "$(cat prompt.txt)"."""
    if text is None:
        return None
    _require_utf8(text, name)
    return text.removeprefix(BOM)


def typed_turns() -> Iterator[str]:
    """Yields each line that is typed. Text that is pasted is one turn, however many its lines."""
    with contextlib.suppress(ImportError):
        import readline  # gives `input` editing and a history

        readline.parse_and_bind("set enable-bracketed-paste on")
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> ")).strip():
                yield line


def piped_turns() -> Iterator[str]:
    """Yields each line of standard input that is not blank, as it arrives."""
    return (line for line in _piped_lines() if line.strip())


def with_all_input(prompt: str | None) -> str:
    """Returns one turn: the prompt, if there is one, a blank line, and all of standard input."""
    text = "\n".join(_piped_lines())
    if not text.strip():
        raise StartupError("--stdin is given, but standard input is empty")
    return f"{prompt}\n\n{text}" if prompt else text


def input_is_redirected() -> bool:
    """Says whether standard input is a pipe, or a file with something in it."""
    try:
        status = os.fstat(0)
    except OSError:
        return False
    return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)


def _piped_lines() -> Iterator[str]:
    for line in read_lines(sys.stdin.buffer, "standard input"):
        yield line.removeprefix(BOM).rstrip("\r\n")
