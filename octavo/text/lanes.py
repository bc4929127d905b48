"""Runs the encoder on threads. Large texts take turns on one, since each needs much memory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from octavo.errors import RequestError
from octavo.text.encoder import Encoder
from octavo.text.grammar_workers import GrammarWorkers
from octavo.text.prompts import Conversation, Encoded, EncodeJob, Prompt

T = TypeVar("T")
_LARGE = 256 << 10  # characters or ids


class Lanes:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._grammars = encoder, GrammarWorkers()
        self._small, self._large = ThreadPoolExecutor(4), ThreadPoolExecutor(1)

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        size = sum(_size(job.prompt) for job in jobs)
        prompts = await self._run(size, lambda: list(map(self._encoder, jobs)))
        if isinstance(prompts, RequestError):
            return prompts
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
        return await self._run(len(ids), lambda: self._encoder.text_of(ids))

    async def _run(self, size: int, work: Callable[[], T]) -> T | RequestError:
        lane = self._large if size > _LARGE else self._small
        try:
            return await asyncio.get_running_loop().run_in_executor(lane, work)
        except RequestError as error:
            return error


def _size(prompt: Prompt) -> int:
    if not isinstance(prompt, Conversation):
        return len(prompt)
    # Besides its text, a message may hold calls and reasoning.
    messages = (len(m["content"]) + 32 if len(m) == 2 else len(str(m)) for m in prompt.messages)
    return sum(messages) + len(str(prompt.tools))
