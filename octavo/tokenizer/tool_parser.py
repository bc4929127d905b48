"""Splits an answer into reasoning, text and tool calls as it arrives.

A grammar holds the calls to their format, so they are well formed, though they may be cut off.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from octavo.tokenizer.chat_formats import (
    END_FUNCTION,
    END_PARAMETER,
    END_THINK,
    PARAMETER,
    THINK,
    CallFormat,
)
from octavo.tokenizer.detokenizer import find_first, find_opening

Thought = Literal["none", "optional", "open"]
# How the XML format writes a value: a string bare, or a string or `null` bare, or anything as JSON.
Spelling = Literal["text", "nullable", "json"]
Kind = Literal["text", "reasoning", "call", "arguments"]
_Step = Generator[None, None, bool]  # yields to wait for text; returns whether it found its mark
_JSON_MARK = re.compile(r'[\\"{}]')


@dataclass(frozen=True)
class Syntax:
    thought: Thought = "none"
    calls: CallFormat | None = None
    # By tool and parameter. None stands for each parameter that the tool does not list.
    spellings: Mapping[tuple[str, str | None], Spelling] = field(default_factory=dict)


class Piece(NamedTuple):
    """A call's text is the tool's name, and the arguments after it join to JSON."""

    kind: Kind
    text: str


class OutputParser:
    """However the text is cut, the pieces join to the same."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._buffer, self._final, self._fed = "", False, 0
        self._pieces: list[Piece] = []
        self._steps = self._answer()
        self.called = False  # whether there are calls, and the last is whole
        self.thought_end: int | None = None  # in all the text, once known; 0 if there is no thought

    def feed(self, text: str, final: bool = False) -> list[Piece]:
        self._buffer += text
        self._final, self._fed = final, self._fed + len(text)
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _answer(self) -> Generator[None, None, None]:
        thought, calls = self._syntax.thought, self._syntax.calls
        if thought == "optional" and (yield from self._opens_with((THINK,))):
            yield from self._past(THINK)
            thought = "open"
        if thought == "open":
            yield from self._skip_space()
            yield from self._until((END_THINK,), self._to("reasoning"), trim=True)
            self._take(len(END_THINK))
            self.thought_end = self._fed - len(self._buffer)
            yield from self._skip_space()
        else:
            self.thought_end = 0
        if calls and calls.anywhere:
            calling = yield from self._until(calls.triggers, self._to("text"), trim=True)
        else:
            calling = calls is not None and (yield from self._opens_with(calls.triggers))
        if not (calls and calling):
            yield from self._until((), self._to("text"))
            return
        while (yield from self._past(calls.before_name)):
            self.called = False
            name: list[str] = []
            if not (yield from self._past(calls.after_name, name.append)):
                return
            self._pieces.append(Piece("call", "".join(name)))
            self.called = yield from (self._xml("".join(name)) if calls.xml else self._json())

    def _json(self) -> _Step:
        write, depth, quoted, at = self._to("arguments"), 0, False, 0
        while True:
            while mark := _JSON_MARK.search(self._buffer, at):
                at = mark.end() + (mark[0] == "\\")
                if mark[0] == '"':
                    quoted = not quoted
                elif not quoted:
                    depth += 1 if mark[0] == "{" else -1
                    if not depth:
                        write(self._take(at))
                        return True
            at = max(0, at - len(self._buffer))  # 1 if an escaped character is still to come
            write(self._take(len(self._buffer)))
            if self._final:
                return False
            yield

    def _xml(self, tool: str) -> _Step:
        write, comma = self._to("arguments"), ""
        spellings = self._syntax.spellings
        unlisted = spellings.get((tool, None), "text")
        write("{")
        while (yield from self._until((PARAMETER, END_FUNCTION), _drop)):
            if self._buffer.startswith(END_FUNCTION):
                write("}")
                return True
            yield from self._past(PARAMETER)
            parts: list[str] = []
            if not (yield from self._past(">\n", parts.append)):
                break
            key = "".join(parts)
            write(f"{comma}{_quote(key)}: ")
            comma, spelling = ", ", spellings.get((tool, key), unlisted)
            if not (yield from self._value(spelling, write)):
                break
        return False

    def _value(self, spelling: Spelling, write: Callable[[str], None]) -> _Step:
        if spelling == "nullable" and (yield from self._opens_with((f"null{END_PARAMETER}",))):
            spelling = "json"
        if spelling == "json":
            return (yield from self._past(END_PARAMETER, write))
        write('"')
        whole = yield from self._past(END_PARAMETER, lambda text: write(_quote(text)[1:-1]))
        write('"' * whole)
        return whole

    def _opens_with(self, marks: tuple[str, ...]) -> _Step:
        """After any white space. Takes nothing."""
        while not (head := self._buffer.lstrip()).startswith(marks):
            if self._final or not any(mark.startswith(head) for mark in marks):
                return False
            yield
        return True

    def _skip_space(self) -> Generator[None, None, None]:
        while not (self._buffer.lstrip() or self._final):
            yield
        self._buffer = self._buffer.lstrip()

    def _until(
        self, marks: tuple[str, ...], write: Callable[[str], None], trim: bool = False
    ) -> _Step:
        """Writes what comes before the first mark, and with `trim` less the space next to it."""
        while (at := find_first(self._buffer, marks)) is None:
            if self._final:
                write(self._take(len(self._buffer)))
                return False
            sure = self._buffer[: find_opening(self._buffer, marks)]
            write(self._take(len(sure.rstrip() if trim else sure)))
            yield
        write(self._take(at).rstrip() if trim else self._take(at))
        return True

    def _past(self, mark: str, write: Callable[[str], None] | None = None) -> _Step:
        found = yield from self._until((mark,), write or _drop)
        self._take(len(mark))
        return found

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _to(self, kind: Kind) -> Callable[[str], None]:
        return lambda text: self._pieces.append(Piece(kind, text)) if text else None


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _drop(text: str) -> None:
    """For the format's own punctuation."""
