"""Groups a run's errors by cause, for the terminal."""

import re
from collections import Counter
from collections.abc import Iterator

from octavo.cli.terminal import brief

_MAX_SHOWN = 5
_MAX_GROUPS = 1000  # bounds the memory when every message is different
_PARTICULARS = re.compile(r"\d+|(?<!\w)'[^']*'")  # numbers and quoted values


class ErrorSummary:
    """Counts errors. Messages that differ only in numbers or quoted values are one cause."""

    def __init__(self) -> None:
        self.total = 0
        self._counts: Counter[str] = Counter()
        self._first: dict[str, tuple[int, str]] = {}  # the line and the message, by cause

    def add(self, line: int, message: str) -> None:
        self.total += 1
        message = brief(message)
        cause = _PARTICULARS.sub("", message)
        if cause in self._counts or len(self._counts) < _MAX_GROUPS:
            self._counts[cause] += 1
            self._first[cause] = min(self._first.get(cause, (line, message)), (line, message))

    def report(self) -> Iterator[str]:
        """Yields a line for each of the most common causes, and one for the rest."""
        rest = self.total
        for cause, count in self._counts.most_common(_MAX_SHOWN):
            line, message = self._first[cause]
            others = f" and {count - 1} more like it" if count > 1 else ""
            yield f"line {line}{others} failed: {message}"
            rest -= count
        if rest:
            yield f"{rest} more failed for other causes; see `error` in the output"
