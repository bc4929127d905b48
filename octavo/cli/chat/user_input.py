"""Reads the user's turns for `octavo chat`, from the keyboard or from standard input."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator

from octavo.cli.text_input import BOM, read_lines
from octavo.errors import StartupError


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
