"""Structured output (guided decoding): follows each request's grammar with llguidance.

A request's `Matcher` holds its grammar, its bad words and its thinking budget. It is built off the
engine's thread and advanced on it, and token_masks.py turns it into a mask over the logits. Its
state is a function of the tokens so far, so an output can continue from them on any replica.
"""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from octavo.engine.sample.bad_words import BadWords
from octavo.engine.sample.thinking_budget import ThinkingState
from octavo.engine.types import Request
from octavo.errors import RequestError, one_line

_COMPILE_THREADS = 4  # so that one slow grammar does not hold up the next
_CACHED_GRAMMARS = 32
# The whole batch waits for each mask, so a grammar has a budget of CPU time. It gains _MASK_SECONDS
# with each token, up to _SPARE_SECONDS in all. A grammar that overruns it fails its request.
_MASK_SECONDS, _SPARE_SECONDS = 0.02, 0.5
_MAX_ERROR_LENGTH = 500
_LIMITS = LLParserLimits(verbose_errors=False)


class Vocabulary(Protocol):
    """What grammars and thinking budgets need of a tokenizer."""

    def __getitem__(self, token: int) -> bytes:
        """Returns a token's bytes, which are empty for a token that is not text."""

    def encode(self, text: bytes) -> list[int]: ...


class GrammarMatcher:
    """One output's position in its grammar, and the CPU time that it may still take."""

    def __init__(self, inner: LLMatcher, credit: float = _SPARE_SECONDS) -> None:
        self._inner, self._credit = inner, credit

    def allowed(self) -> bytes:
        """Returns a bitmask of the allowed next tokens. Bits past the vocabulary mean nothing."""
        self._credit = min(self._credit + _MASK_SECONDS, _SPARE_SECONDS)
        with self._charged():
            return self._inner.compute_bitmask()

    def forced(self) -> list[int]:
        """Returns the next tokens, as far as the grammar leaves no choice (jump-forward tokens)."""
        with self._charged():
            return self._inner.compute_ff_tokens()

    def copy(self) -> "GrammarMatcher":
        """Returns a copy for a draft token, with at most one mask's worth of the CPU time left."""
        return GrammarMatcher(self._inner.deep_copy(), min(self._credit, _MASK_SECONDS))

    def advance(self, token: int) -> None:
        self._inner.consume_token(token)

    @property
    def complete(self) -> bool:
        """Whether the output may end here."""
        return self._inner.is_accepting()

    @property
    def error(self) -> str | None:
        """Why the grammar cannot be followed any further, if it cannot."""
        if self._credit < 0:
            return "the grammar is too slow to follow; an ambiguous one is the usual cause"
        if not self._inner.is_error():
            return None
        cause = one_line(self._inner.get_error().partition("<backtrace")[0])
        return f"the grammar cannot be followed: {cause[:_MAX_ERROR_LENGTH]}"

    @contextlib.contextmanager
    def _charged(self) -> Iterator[None]:
        """Takes the CPU time that the block uses from the credit."""
        start = time.thread_time()
        yield
        self._credit -= time.thread_time() - start


@dataclass
class Matcher:
    """Follows one output token by token, to say which tokens may come next."""

    grammar: GrammarMatcher | None = None
    bad_words: tuple[BadWords, ...] = ()
    thinking: ThinkingState | None = None
    vocabulary: Vocabulary | None = None  # set along with `thinking`

    def banned(self) -> list[int]:
        """Returns the tokens that would complete a bad word."""
        return [token for each in self.bad_words for token in each.banned()]

    def forced_end_tag(self) -> tuple[int, ...]:
        """Returns the tokens that end the reasoning, if its budget is spent."""
        return self.thinking.forced() if self.thinking else ()

    def forced(self) -> list[int]:
        """Returns the next tokens, as far as there is no choice."""
        return list(self.forced_end_tag()) or (self.grammar.forced() if self.grammar else [])

    def after(self, token: int) -> "Matcher":
        """Returns a copy that has advanced by one token."""
        grammar = self.grammar and self.grammar.copy()
        later = Matcher(grammar, self.bad_words, self.thinking, self.vocabulary)
        later.advance(token)
        return later

    def advance(self, token: int) -> None:
        if self.grammar:
            self.grammar.advance(token)
        if self.bad_words:
            self.bad_words = tuple(each.after(token) for each in self.bad_words)
        if self.thinking and self.vocabulary is not None:
            self.thinking = self.thinking.after(token, self.vocabulary[token])

    @property
    def error(self) -> str | None:
        return self.grammar.error if self.grammar else None


class StructuredOutputManager:
    """Gives requests their matchers, and compiles and caches their grammars in a thread pool.

    `load` returns the vocabulary, and `size` is the width of the model's logits. The vocabulary
    is loaded and indexed when it is first needed, unless `prepare` is called earlier.
    """

    def __init__(self, load: Callable[[], Vocabulary], size: int) -> None:
        self._load, self._size = functools.cache(load), size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_COMPILE_THREADS, "grammar")
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_uncached)

    def prepare(self) -> LLTokenizer:
        """Indexes the vocabulary for llguidance, the first time that it is called."""
        with self._lock:
            if self._tokenizer is None:
                table = _TokenTable(self._load(), self._size)
                self._tokenizer = LLTokenizer(TokenizerWrapper(table))
            return self._tokenizer

    async def attach(self, requests: list[Request]) -> list[Request]:
        """Returns the requests with their matchers, without blocking the event loop."""
        if not any(map(_needs_matcher, requests)):
            return requests
        loop = asyncio.get_running_loop()
        # `map` is lazy, so the work is done in the pool.
        return await loop.run_in_executor(self._pool, list, map(self.with_matcher, requests))

    def with_matcher(self, request: Request) -> Request:
        """Returns the request with a matcher, if it needs one, advanced over its output so far."""
        if not _needs_matcher(request):
            return request
        sampling, matcher = request.sampling, Matcher()
        # Only `bad_sequences` may begin in the prompt.
        bans = (sampling.bad_words, list[int]()), (sampling.bad_sequences, request.prompt)
        matcher.bad_words = tuple(BadWords.of(words, before) for words, before in bans if words)
        if budget := sampling.thinking_budget:
            matcher.vocabulary = self._load()
            end_tag = tuple(matcher.vocabulary.encode(budget.end))
            matcher.thinking = ThinkingState(budget, end_tag, budget.is_open)
        for token in request.output_tokens:
            matcher.advance(token)
        if request.grammar:
            if not sampling.stop_token_ids:
                raise RequestError("a grammar needs an end-of-text token, and this model has none")
            compiled, lock = self._compile(request.grammar)
            with lock:
                own = compiled.deep_copy()
            own.consume_tokens(list(request.output_tokens))
            matcher.grammar = GrammarMatcher(own)
        return replace(request, matcher=matcher)

    def _compile_uncached(self, grammar: str) -> tuple[LLMatcher, threading.Lock]:
        """Returns a matcher at the grammar's start, and the lock to hold while copying it."""
        compiled = LLMatcher(self.prepare(), grammar, log_level=0, limits=_LIMITS)
        GrammarMatcher(compiled).allowed()  # the first mask is the slowest, and may show a fault
        if error := GrammarMatcher(compiled).error:
            raise RequestError(error, code="invalid_grammar")
        return compiled, threading.Lock()


def _needs_matcher(request: Request) -> bool:
    params = request.sampling
    return any([request.grammar, params.bad_words, params.bad_sequences, params.thinking_budget])


class _TokenTable:
    """Adapts a `Vocabulary` to the form that llguidance takes.

    Its end-of-text token is a made-up one past the last byte of the model's masks, since each
    request has stop tokens of its own.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = size + -size % 8  # rounded up to a whole byte
        # llguidance takes a token that begins with 0xff for a special one.
        self.tokens = [
            (vocabulary[token] if token < size else b"") or b"\xff<[%d]>" % token
            for token in range(self.eos_token_id + 1)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode(text)
