"""Grammars, bad words and thinking budgets: made ready off the engine's thread, and followed on it.

Each is a function of the tokens so far, so an answer can go on from them on any replica.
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
from octavo.engine.sample.thinking_budget import Thought
from octavo.engine.types import Request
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


class GrammarMatcher:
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

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._inner.deep_copy(), min(self._credit, _MASK_SECONDS))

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


@dataclass
class Matcher:
    """Follows one answer, to say which tokens may come next."""

    grammar: GrammarMatcher | None = None
    bad_words: tuple[BadWords, ...] = ()
    thought: Thought | None = None
    vocabulary: Vocabulary | None = None  # which a thought needs

    def banned(self) -> list[int]:
        return [token for each in self.bad_words for token in each.banned()]

    def closing(self) -> tuple[int, ...]:
        """The tokens that end a thought, if its budget is spent."""
        return self.thought.forced() if self.thought else ()

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return list(self.closing()) or (self.grammar.forced() if self.grammar else [])

    def after(self, token: int) -> "Matcher":
        grammar = self.grammar and self.grammar.copy()
        later = Matcher(grammar, self.bad_words, self.thought, self.vocabulary)
        later.advance(token)
        return later

    def advance(self, token: int) -> None:
        if self.grammar:
            self.grammar.advance(token)
        if self.bad_words:
            self.bad_words = tuple(each.after(token) for each in self.bad_words)
        if self.thought and self.vocabulary is not None:
            self.thought = self.thought.after(token, self.vocabulary[token])

    @property
    def error(self) -> str | None:
        return self.grammar.error if self.grammar else None


class Grammars:
    """Gives requests their matchers.

    The vocabulary is indexed for the first grammar, unless `prepare` comes before.
    """

    def __init__(self, load: Callable[[], Vocabulary], size: int) -> None:
        self._load, self._size = functools.cache(load), size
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
        if not any(map(_needs_matcher, requests)):
            return requests
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pool, lambda: list(map(self.matched, requests)))

    def matched(self, request: Request) -> Request:
        if not _needs_matcher(request):
            return request
        sampling, matcher = request.sampling, Matcher()
        bans = (sampling.bad_words, list[int]()), (sampling.bad_sequences, request.prompt)
        matcher.bad_words = tuple(BadWords.of(words, before) for words, before in bans if words)
        if budget := sampling.thinking_budget:
            matcher.vocabulary = vocabulary = self._load()
            matcher.thought = Thought(budget, tuple(vocabulary.encode(budget.end)), budget.is_open)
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

    def _compile_anew(self, grammar: str) -> tuple[LLMatcher, threading.Lock]:
        compiled = LLMatcher(self.prepare(), grammar, log_level=0, limits=_LIMITS)
        GrammarMatcher(compiled).allowed()  # the first mask is the slowest, and may show a fault
        if error := GrammarMatcher(compiled).error:
            raise RequestError(error, code="invalid_grammar")
        return compiled, threading.Lock()


def _needs_matcher(request: Request) -> bool:
    asked = request.sampling
    return bool(request.grammar or asked.bad_words or asked.bad_sequences or asked.thinking_budget)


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
