"""Grammars, compiled by llguidance off the engine's thread, and followed token by token on it."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from octavo.engine.messages import Request
from octavo.errors import RequestError, one_line

_COMPILERS = 4  # so that one slow grammar does not hold up the next
_REMEMBERED = 32
# All streams wait for each mask, so a grammar gets this much CPU time a token, and some to spare.
_MASK_SECONDS, _SPARE_SECONDS = 0.02, 0.5
_LIMITS = LLParserLimits(verbose_errors=False)


class Vocabulary(Protocol):
    def __getitem__(self, token: int) -> bytes:
        """Empty for a token that is no text."""

    def encode(self, text: bytes) -> list[int]: ...


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, inner: LLMatcher, credit: float = _SPARE_SECONDS) -> None:
        self._inner, self._credit = inner, credit

    def allowed(self) -> bytes:
        """A bit for each token that may come next. Past the vocabulary they mean nothing."""
        self._credit = min(self._credit + _MASK_SECONDS, _SPARE_SECONDS)
        with self._charged():
            return self._inner.compute_bitmask()

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        with self._charged():
            return self._inner.compute_ff_tokens()

    def after(self, token: int) -> "Matcher":
        later = Matcher(self._inner.deep_copy(), min(self._credit, _MASK_SECONDS))
        later.advance(token)
        return later

    def advance(self, token: int) -> None:
        self._inner.consume_token(token)

    @property
    def complete(self) -> bool:
        return self._inner.is_accepting()

    @property
    def error(self) -> str | None:
        if self._credit < 0:
            return "the grammar is too slow to follow; an ambiguous one is the usual cause"
        if not self._inner.is_error():
            return None
        cause = one_line(self._inner.get_error().partition("<backtrace")[0])
        return f"the grammar cannot be followed: {cause[:500]}"

    @contextlib.contextmanager
    def _charged(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._credit -= time.thread_time() - start


class Grammars:
    """The vocabulary is indexed for the first grammar, unless `prepare` comes before."""

    def __init__(self, load: Callable[[], Vocabulary], size: int) -> None:
        self._load, self._size = load, size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_COMPILERS, "grammar")
        self._compile = functools.lru_cache(_REMEMBERED)(self._compile_anew)

    def prepare(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(self._load(), self._size)))
            return self._tokenizer

    async def attach(self, requests: list[Request]) -> list[Request]:
        if not any(request.grammar for request in requests):
            return requests
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pool, lambda: list(map(self.matched, requests)))

    def matched(self, request: Request) -> Request:
        if not request.grammar:
            return request
        if not request.sampling.stop_token_ids:
            raise RequestError("a grammar needs an end-of-text token, and this model has none")
        compiled, lock = self._compile(request.grammar)
        with lock:
            own = compiled.deep_copy()
        own.consume_tokens(list(request.answered))
        return replace(request, matcher=Matcher(own))

    def _compile_anew(self, grammar: str) -> tuple[LLMatcher, threading.Lock]:
        compiled = LLMatcher(self.prepare(), grammar, log_level=0, limits=_LIMITS)
        Matcher(compiled).allowed()  # the first mask is the slowest, and may show a fault
        if error := Matcher(compiled).error:
            raise RequestError(error, code="invalid_grammar")
        return compiled, threading.Lock()


class _Tokens:
    """A vocabulary as llguidance takes it.

    Its end token lies past the model's last mask byte, since each request has ends of its own.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = size + -size % 8
        self.tokens = [
            (vocabulary[token] if token < size else b"") or b"\xff<[%d]>" % token
            for token in range(self.eos_token_id + 1)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode(text)
