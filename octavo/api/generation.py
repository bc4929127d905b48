"""The one request that every dialect translates into, and the one stream that comes back."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import NamedTuple

from octavo.engine.messages import FinishReason
from octavo.errors import RequestError
from octavo.text.encoder import Prompt


@dataclass(frozen=True)
class GenerationRequest:
    """None takes the server's default."""

    prompt: Prompt
    stream: bool = False
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # the dialect's, if the server has none
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stops: tuple[str, ...] = ()
    ignore_eos: bool = False


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Delta(NamedTuple):
    text: str
    usage: Usage  # so far
    finish_reason: FinishReason | None = None


class Generation:
    """An answer as it grows. Text that its reader is too slow for gathers into one delta."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self._unread: Delta | None = None
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def write(self, delta: Delta) -> None:
        self._unread = (
            delta._replace(text=self._unread.text + delta.text) if self._unread else delta
        )
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while True:
            if delta := self._unread:
                self._unread = None
                yield delta
                if delta.finish_reason:
                    return
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def whole(self) -> Delta:
        deltas = [delta async for delta in self]
        return deltas[-1]._replace(text="".join(delta.text for delta in deltas))
