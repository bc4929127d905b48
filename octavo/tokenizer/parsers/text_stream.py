"""The buffer from which the reasoning parser and the tool parser read an answer as it arrives.

A parser is a generator that reads like a parser of a whole text. Wherever it needs text that has
not arrived, it yields, and `OutputParser.feed` resumes it with the next chunk.
"""

from collections.abc import Callable, Generator

from octavo.tokenizer.stop_strings import find_first, find_partial_match
from octavo.tokenizer.types import Piece, PieceKind

# One step of a parser. It yields to wait for text, and returns whether it found what it looked for.
ParseStep = Generator[None, None, bool]
Writer = Callable[[str], None]


def _discard(text: str) -> None:
    """Drops text that is only a format's punctuation."""


class TextStream:
    """Holds the text that is not yet parsed, and the pieces that are not yet returned."""

    def __init__(self) -> None:
        self.buffer = ""
        self.final = False  # whether the answer ends with the buffer
        self.pieces: list[Piece] = []

    def take(self, count: int) -> str:
        """Removes and returns the first `count` characters."""
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        return taken

    def writer(self, kind: PieceKind) -> Writer:
        """Returns a function that emits its text, unless that is empty, as a piece of this kind."""
        return lambda text: self.pieces.append(Piece(kind, text)) if text else None

    def starts_with(self, marks: tuple[str, ...]) -> ParseStep:
        """Tells whether one of the marks comes next, after any white space. Consumes nothing."""
        while not (head := self.buffer.lstrip()).startswith(marks):
            if self.final or not any(mark.startswith(head) for mark in marks):
                return False
            yield
        return True

    def skip_space(self) -> Generator[None, None, None]:
        """Consumes white space, up to the next other character or the end of the answer."""
        while not (self.buffer.lstrip() or self.final):
            yield
        self.buffer = self.buffer.lstrip()

    def read_until(
        self, marks: tuple[str, ...], write: Writer = _discard, trim: bool = False
    ) -> ParseStep:
        """Writes the text before the first of the marks, or all of it if none comes.

        Text that may be the start of a mark is held back until that is decided. With `trim`, the
        white space just before the mark is dropped.
        """
        while (match := find_first(self.buffer, marks)) is None:
            if self.final:
                write(self.take(len(self.buffer)))
                return False
            settled = self.buffer[: find_partial_match(self.buffer, marks)]
            write(self.take(len(settled.rstrip() if trim else settled)))
            yield
        before = self.take(match[0])
        write(before.rstrip() if trim else before)
        return True

    def read_rest(self, write: Writer) -> Generator[None, None, None]:
        """Writes all the text that is still to come."""
        write(self.take(len(self.buffer)))
        while not self.final:
            yield
            write(self.take(len(self.buffer)))

    def read_past(self, mark: str, write: Writer = _discard, trim: bool = False) -> ParseStep:
        """Does as `read_until`, and consumes the mark too."""
        found = yield from self.read_until((mark,), write, trim)
        self.take(len(mark))
        return found

    def read_past_any(self, marks: tuple[str, ...], write: Writer = _discard) -> ParseStep:
        """Does as `read_until`, and consumes the mark that it finds."""
        found = yield from self.read_until(marks, write)
        self.take(len(min(filter(self.buffer.startswith, marks), default="")))
        return found
