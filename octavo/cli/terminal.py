"""Makes text from a file, a server or a model safe to print: it cannot drive the terminal."""

import re

from octavo.errors import one_line

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_MESSAGE_CHARS = 300


def without_controls(text: str) -> str:
    """Removes control characters other than tab and newline."""
    return _CONTROL.sub("", text)


def brief(message: str) -> str:
    """Returns the message as one short line, with unprintable characters escaped."""
    line = one_line(message)
    if len(line) > _MAX_MESSAGE_CHARS:
        line = line[:_MAX_MESSAGE_CHARS] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
