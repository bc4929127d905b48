"""The `Writer` interface, which each protocol implements, and the parts that writers share."""

import abc
import itertools
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import pydantic_core

from octavo.api.errors import openai_error
from octavo.api.protocols.common.generation import GenerationBody
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Generation
from octavo.tokenizer.types import Piece, PieceKind

BodyT = TypeVar("BodyT", bound=GenerationBody)


class Writer(abc.ABC, Generic[BodyT]):
    """Translates the deltas of one generation into one protocol's response.

    The route makes one for each request. It calls either `response` once, or the `stream_*`
    methods, whose results are server-sent events. The defaults end a stream as OpenAI's chat does.
    """

    def __init__(self, body: BodyT, generation: Generation) -> None:
        self.body, self.generation = body, generation

    @abc.abstractmethod
    def response(self, choices: list[Delta]) -> Any:
        """Returns the JSON of a response that is not streamed. Each delta is a whole choice."""

    @abc.abstractmethod
    def stream_delta(self, delta: Delta) -> str:
        """Returns the events for what one choice has gained. There may be none."""

    def stream_end(self) -> str:
        """Returns the events that follow the last delta of the last choice."""
        return "data: [DONE]\n\n"

    def stream_error(self, error: RequestError) -> str:
        """Returns the events that end a stream which fails after its 200 was sent."""
        return sse_data(openai_error(error))

    def stream_keep_alive(self) -> str:
        """Returns what fills a silence. Override it if the clients time out despite comments."""
        return ": keep-alive\n\n"


def sse_data(payload: Any) -> str:
    """Returns a server-sent event that has only data."""
    # ASCII only: some clients split lines at U+2028 and other Unicode line breaks.
    return f"data: {pydantic_core.to_json(payload, ensure_ascii=True).decode()}\n\n"


def sse_event(kind: str, **fields: Any) -> str:
    """Returns a named server-sent event. Its data repeats the name as `type`."""
    return f"event: {kind}\n{sse_data({'type': kind, **fields})}"


@dataclass
class Block:
    """One part of an answer: a run of text or of reasoning, or one tool call with its arguments."""

    kind: PieceKind
    index: int  # in the answer
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    parts: list[str] = field(default_factory=list)
    last: bool = False  # whether it ends the answer, which is known when it closes

    @property
    def text(self) -> str:
        return "".join(self.parts)


# What happened to a block, and for `grow` the text that it gained.
Change = tuple[Literal["open", "grow", "close"], Block, str]


class Blocks:
    """Groups the deltas of one choice into blocks. An answer has at least one, if an empty text."""

    def __init__(self) -> None:
        self.all: list[Block] = []

    @classmethod
    def of(cls, whole: Delta) -> list[Block]:
        """Returns the blocks of a finished choice."""
        blocks = cls()
        list(blocks.add(whole))
        return blocks.all

    def add(self, delta: Delta) -> Iterator[Change]:
        """Applies a delta, and yields each change as it is made. Only the last block is open."""
        empty = delta.finish_reason and not (self.all or delta.pieces)
        pieces = [Piece("text", "")] if empty else delta.pieces
        for kind, text in _joined(pieces) if len(pieces) > 1 else pieces:
            if kind == "call" or not self.all or kind not in (self.all[-1].kind, "arguments"):
                if self.all:
                    yield "close", self.all[-1], ""
                self.all.append(Block(kind, len(self.all), text if kind == "call" else ""))
                yield "open", self.all[-1], ""
            if kind != "call" and text:
                self.all[-1].parts.append(text)
                yield "grow", self.all[-1], text
        if delta.finish_reason:
            self.all[-1].last = True
            yield "close", self.all[-1], ""


def _joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Joins neighbouring pieces of one kind, but not `call` pieces: each is a tool's name."""
    for kind, run in itertools.groupby(pieces, lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        yield from (Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
