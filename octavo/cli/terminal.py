"""Writes to the terminal: progress bars, warnings, and untrusted text.

Text from a file, a server or a model may hold escape sequences, so it is cleaned before printing.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

from octavo.errors import one_line

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_MESSAGE_CHARS = 300

OnProgress = Callable[[int, int], None]  # takes the amount done and the total


@contextlib.contextmanager
def progress_bar(before: str, during: str, unit: str) -> Iterator[OnProgress]:
    """Shows progress: as a bar on a terminal, and otherwise as a line at each quarter.

    The label is `before` until the first report of progress, and `during` from then on.
    """
    console = Console(stderr=True)
    if console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(before, total=None)
            yield lambda n, total: bar.update(task, description=during, completed=n, total=total)
        return
    quarters: set[int] = set()

    def log(done: int, total: int) -> None:
        if (quarter := 4 * done // total) not in quarters:
            quarters.add(quarter)
            print(f"{during}: {done} of {total} {unit}", file=sys.stderr)

    print(before, file=sys.stderr)
    yield log


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def without_controls(text: str) -> str:
    """Removes control characters other than tab and newline."""
    return _CONTROL.sub("", text)


def brief(message: str) -> str:
    """Returns the message as one short line, with unprintable characters escaped."""
    line = one_line(message)
    if len(line) > _MAX_MESSAGE_CHARS:
        line = line[:_MAX_MESSAGE_CHARS] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
