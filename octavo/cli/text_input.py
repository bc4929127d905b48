"""Reads the UTF-8 text that users give to the clients."""

import io
import re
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
            require_utf8(line, f"line {number} of {name}")
            yield line
    finally:
        if not file.closed:
            text.detach()


def require_utf8(text: str, name: str) -> None:
    """Refuses text that was decoded from anything but UTF-8."""
    if _NOT_TEXT.search(text):
        raise StartupError(
            f"{name} is not UTF-8 text. Save it with the encoding UTF-8, "
            'not UTF-16 ("Unicode") or Windows-1252 ("ANSI")'
        )
