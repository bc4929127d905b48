"""Runs the tokenizer off the event loop, so that no prompt waits behind a far larger one.

The pool is three `ThreadPoolExecutor`s, chosen by the size of the prompt. With a single executor, a
few prompts of megabytes would hold every thread for seconds, and raise the TTFT of all others.
Medium and large prompts get only one thread each, since tokenizing them takes much memory. A tiny
prompt needs no thread: tokenizing it takes less time than waking one.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from octavo.errors import RequestError
from octavo.tokenizer.grammar.workers import GrammarWorkers
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.types import Conversation, Encoded, EncodeJob, Prompt

_MAX_TINY, _MAX_SMALL, _MAX_MEDIUM = 1 << 10, 256 << 10, 1536 << 10  # in characters or token ids
_MESSAGE_OVERHEAD = 32  # about as many characters as a template writes around a message


class TokenizerPool:
    """Tokenizes requests and compiles their grammars, for one model.

    A `RequestError` is returned and not raised, since Ray would wrap and log it.
    """

    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer, self._grammars = tokenizer, GrammarWorkers()
        self._small = ThreadPoolExecutor(4)
        self._medium, self._large = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        """Encodes all the prompts of one request, or returns the first error."""
        prompts: list[Encoded] = []
        batches = list(_batches(jobs))
        try:
            for size, batch in batches:
                if len(jobs) == 1 and size <= _MAX_TINY and not jobs[0].bad_words:
                    prompts.append(self._tokenizer(jobs[0]))
                    continue
                # A request of many batches leaves the small prompts' threads alone.
                executor = self._executor(size if len(batches) == 1 else max(size, _MAX_MEDIUM))
                lazily_encoded = map(self._tokenizer, batch)  # the work happens in `list`
                prompts += await asyncio.wrap_future(executor.submit(list, lazily_encoded))
            await self._add_grammars(jobs, prompts)
        except RequestError as error:
            return error
        return prompts

    async def detokenize(self, ids: list[int]) -> str | RequestError:
        """Decodes a whole list of ids, for `/detokenize`."""
        try:
            executor = self._executor(len(ids))
            return await asyncio.wrap_future(executor.submit(self._tokenizer.decode, ids))
        except RequestError as error:
            return error

    async def _add_grammars(self, jobs: list[EncodeJob], prompts: list[Encoded]) -> None:
        """Replaces each of the prompts that needs a grammar by a copy that has it."""
        previous = None
        for index, (job, encoded) in enumerate(zip(jobs, prompts, strict=True)):
            if grammar_job := self._tokenizer.grammar_job(job, encoded):
                if grammar_job != previous:  # a list of prompts shares one grammar
                    grammar, syntax = await self._grammars.compile(grammar_job)
                    previous = grammar_job
                own_syntax = syntax if encoded.syntax else None
                prompts[index] = replace(encoded, grammar=grammar, syntax=own_syntax)

    def _executor(self, size: int) -> ThreadPoolExecutor:
        if size <= _MAX_SMALL:
            return self._small
        return self._medium if size <= _MAX_MEDIUM else self._large


def _batches(jobs: list[EncodeJob]) -> Iterator[tuple[int, list[EncodeJob]]]:
    """Splits a request's prompts into batches, with their sizes. Other requests run in between."""
    total, batch = 0, list[EncodeJob]()
    for job in jobs:
        size = _size(job.prompt)
        if batch and total + size > _MAX_SMALL:
            yield total, batch
            total, batch = 0, []
        total += size
        batch.append(job)
    yield total, batch


def _size(prompt: Prompt) -> int:
    """Estimates a prompt's length in characters or token ids."""
    if not isinstance(prompt, Conversation):
        return len(prompt)
    # A message with more keys than `role` and `content` may also hold tool calls and reasoning.
    sizes = (
        len(m["content"]) + _MESSAGE_OVERHEAD if len(m) == 2 else len(str(m))
        for m in prompt.messages
    )
    return sum(sizes) + len(str(prompt.tools)) + len(str(prompt.variables))
