"""Splits a JSON Lines file into lines, without what editors and people add around them."""

import re
import string
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from octavo.cli.text_input import BOM, read_lines
from octavo.errors import StartupError

Json = dict[str, Any]
# Files that were joined end to end have a byte-order mark in the middle, too.
_PADDING = string.whitespace + BOM + "\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"
_STARTS_WITH_KEY = re.compile(r'"\w+"\s*:')


class Line(NamedTuple):
    """A line that is not blank."""

    number: int  # from 1, as an editor counts
    offset: int  # of `text` in the file, in bytes
    text: str


def json_lines(file: BinaryIO, name: str) -> Iterator[Line]:
    """Yields the lines unparsed. Refuses JSON that spans lines, whose pieces could be misread."""
    offset, first = 0, True
    for number, raw in enumerate(read_lines(file, name), 1):
        unindented = raw.lstrip(_PADDING)
        if text := unindented.rstrip(_PADDING + ","):
            if first and text.startswith("[") and not text.endswith("]"):
                raise StartupError(
                    f"{name} is a JSON array, but it should have one object on each line. "
                    "Convert it with jq -c '.[]'"
                )
            if _STARTS_WITH_KEY.match(text):
                raise StartupError(
                    f"line {number} of {name} is part of a pretty-printed JSON object, but each "
                    "object should be on one line. Convert the file with jq -c ."
                )
            indent = raw[: len(raw) - len(unindented)]
            yield Line(number, offset + len(indent.encode()), text)
            first = False
        offset += len(raw.encode())
