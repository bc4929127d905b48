"""Runs the encoder on threads, so that no text waits for one that is far larger.

Small texts have several threads. Medium and large ones have one each, since they need much memory.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from octavo.errors import RequestError
from octavo.tokenizer.grammar.workers import GrammarWorkers
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.types import Conversation, Encoded, EncodeJob, Prompt

T = TypeVar("T")
_SMALL, _MEDIUM = 256 << 10, 1536 << 10  # the most characters or ids in each


class TokenizerPool:
    def __init__(self, encoder: PromptTokenizer) -> None:
        self._encoder, self._grammars = encoder, GrammarWorkers()
        self._small = ThreadPoolExecutor(4)
        self._medium, self._large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        prompts: list[Encoded] = []
        parts = list(_parts(jobs))
        for size, part in parts:
            # A request of many parts leaves the small texts' threads alone.
            lane = self._lane(size if len(parts) == 1 else max(size, _MEDIUM))
            done = await _run(lane, functools.partial(self._encode_all, part))
            if isinstance(done, RequestError):
                return done
            prompts += done
        last, written = None, None
        for index, (job, encoded) in enumerate(zip(jobs, prompts, strict=True)):
            if wanted := self._encoder.grammar_job(job, encoded):
                if written is None or wanted != last:  # a list of prompts shares its shape
                    last, written = wanted, await self._grammars.write(wanted)
                if isinstance(written, RequestError):
                    return written
                syntax = written[1] if encoded.syntax else None
                prompts[index] = replace(encoded, grammar=written[0], syntax=syntax)
        return prompts

    async def detokenize(self, ids: list[int]) -> str | RequestError:
        return await _run(self._lane(len(ids)), lambda: self._encoder.text_of(ids))

    def _encode_all(self, jobs: list[EncodeJob]) -> list[Encoded]:
        return list(map(self._encoder, jobs))

    def _lane(self, size: int) -> ThreadPoolExecutor:
        if size <= _SMALL:
            return self._small
        return self._medium if size <= _MEDIUM else self._large


async def _run(lane: ThreadPoolExecutor, work: Callable[[], T]) -> T | RequestError:
    try:
        return await asyncio.get_running_loop().run_in_executor(lane, work)
    except RequestError as error:
        return error


def _parts(jobs: list[EncodeJob]) -> Iterator[tuple[int, list[EncodeJob]]]:
    """Splits a request's prompts into runs, with their sizes. Other requests go between them."""
    total, part = 0, list[EncodeJob]()
    for job in jobs:
        size = _size(job.prompt)
        if part and total + size > _SMALL:
            yield total, part
            total, part = 0, []
        total += size
        part.append(job)
    yield total, part


def _size(prompt: Prompt) -> int:
    if not isinstance(prompt, Conversation):
        return len(prompt)
    # Besides its text, a message may hold calls and reasoning.
    messages = (len(m["content"]) + 32 if len(m) == 2 else len(str(m)) for m in prompt.messages)
    return sum(messages) + len(str(prompt.tools))
