"""What every dialect's answers are made of."""

import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from octavo.errors import RequestError
from octavo.frontend.types import Delta
from octavo.tokenizer.tool_parser import Kind, Piece

DONE = "data: [DONE]\n\n"
# ASCII only: some clients split lines at U+2028 and its kin.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Writer(Protocol):
    """Writes one generation, whole or else as server-sent events."""

    def whole(self, choices: list[Delta]) -> Any: ...

    def event(self, delta: Delta) -> str: ...

    def end(self) -> str:
        """After the last choice's last event."""

    def error(self, error: RequestError) -> str: ...


@runtime_checkable
class KeepsAlive(Protocol):
    """A writer whose protocol has events for a silence. Its clients do not count comments."""

    def keep_alive(self) -> str: ...


def data(payload: Any) -> str:
    return f"data: {_encode(payload)}\n\n"


def named(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n{data({'type': kind, **fields})}"


@dataclass
class Block:
    """A run of text or of reasoning, or one tool call with its arguments."""

    kind: Kind
    index: int  # in the answer
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    parts: list[str] = field(default_factory=list)
    last: bool = False  # known when it closes

    @property
    def text(self) -> str:
        return "".join(self.parts)


Change = tuple[Literal["open", "grow", "close"], Block, str]


class Blocks:
    """An answer has at least one, if only an empty text."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    @classmethod
    def of(cls, whole: Delta) -> list[Block]:
        blocks = cls()
        list(blocks.add(whole))
        return blocks.all

    def add(self, delta: Delta) -> Iterator[Change]:
        empty = delta.finish_reason and not (self.all or delta.pieces)
        for kind, text in _joined([Piece("text", "")] if empty else delta.pieces):
            if kind == "call" or not self.all or kind not in (self.all[-1].kind, "arguments"):
                yield from (("close", block, "") for block in self.all[-1:])
                self.all.append(Block(kind, len(self.all), text if kind == "call" else ""))
                yield "open", self.all[-1], ""
            if kind != "call" and text:
                self.all[-1].parts.append(text)
                yield "grow", self.all[-1], text
        if delta.finish_reason:
            self.all[-1].last = True
            yield "close", self.all[-1], ""


def _joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for kind, run in itertools.groupby(pieces, lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        yield from (Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
