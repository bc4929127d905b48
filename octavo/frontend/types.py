"""The one request that every API protocol translates into, and the one stream that comes back."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from octavo.engine.sampling_params import LogprobsMode, SamplingParams
from octavo.errors import RequestError
from octavo.tokenizer.types import Piece, PieceKind, Prompt, StructuredOutput

Finish = Literal["stop", "length", "abort", "tool_calls"]
MAX_UNREAD = 2_000_000  # tokens and log-probabilities


@dataclass(frozen=True)
class GenerationRequest:
    """One prompt, and how to answer it `n` times. None takes the server's default."""

    prompt: Prompt
    n: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # the protocol's own, used if the server has none
    min_tokens: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)  # temperature, top_p and the like
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stops: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    keep_stop: bool = False  # whether the text ends with the stop string that ended it
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    structured_output: StructuredOutput | None = None  # what the answer must match
    parsed: bool = True  # whether a chat answer is split into text, reasoning and tool calls
    top_logprobs: int | None = None  # alternatives for each token; None asks for no logprobs at all
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens
    logprobs_mode: LogprobsMode | None = None
    # Whether logprobs go with the token ids, one for each, and not with the text. They then cover
    # an end token and a stop string too.
    logprobs_for_ids: bool = False
    echo: bool = False
    priority: int = 0  # lower runs first
    thinking_budget: int | None = None  # tokens of reasoning, after which its end tag is forced
    bad_words: tuple[str, ...] = ()  # strings that the answer may not contain
    cache_salt: str = ""  # only requests with the same salt share cached prompts
    label: str | None = None  # the client's own name for it, which need not be unique


class Usage(NamedTuple):
    """Token counts. `cached_tokens` are the prompt's tokens that hit the prefix cache."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Alternative(NamedTuple):
    """One of the likeliest tokens at a position."""

    id: int
    token: bytes
    logprob: float


class TokenLogprob(NamedTuple):
    """One token of an answer with its log-probability, and those of the likeliest others."""

    id: int
    token: bytes
    offset: int  # in the text, before any parsing
    logprob: float | None  # None for a prompt's first token
    top_logprobs: list[Alternative]
    rank: int = 1
    ends: bool = False  # whether it is an end-of-text token that chat's logprobs leave out

    def ranked(self) -> list[tuple[Alternative, int]]:
        """Returns this token and then the likeliest others, each with its rank."""
        assert self.logprob is not None
        others = ((each, rank) for rank, each in enumerate(self.top_logprobs, 1))
        own = Alternative(self.id, self.token, self.logprob), self.rank
        return [own, *(other for other in others if other[0].id != self.id)]


@dataclass
class Delta:
    """What is new in one choice since its last delta."""

    index: int
    usage: Usage  # of this choice, so far
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: Finish | None = None
    stop: str | int | None = None  # the string or token that ended it
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # in the first delta

    def text(self, kind: PieceKind = "text") -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.usage, self.finish_reason, self.stop = later.usage, later.finish_reason, later.stop


class Generation:
    """The answers to one request, as its caller reads them: iterate over it, or await `whole`.

    Deltas that a slow reader has not yet taken are merged, into one for each choice.
    """

    sampling: SamplingParams  # of the first choice, with the server's defaults filled in
    is_bounded = True  # whether `MAX_UNREAD` applies

    def __init__(
        self,
        requests: list[GenerationRequest],
        prompt_ids: list[list[int]],
        model: str,
        streamed: bool,
    ) -> None:
        self.id, self.started = uuid.uuid4().hex, time.time()
        self.requests, self.model, self.streamed = requests, model, streamed
        self.fingerprint: str | None = None  # known before the first delta
        self.prompt_ids = prompt_ids  # one list for each of `requests`
        self.error: RequestError | None = None
        self._firsts = [sibling == 0 for request in requests for sibling in range(request.n)]
        self._unfinished = len(self._firsts)
        self._usages = [
            Usage(len(ids))
            for request, ids in zip(requests, prompt_ids, strict=True)
            for _ in range(request.n)
        ]
        self._unread: dict[int, Delta] = {}
        self._unread_size = 0
        self._changed = asyncio.Event()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        """The token counts so far. A prompt counts once, however many choices it has."""
        prompts = [usage for usage, first in zip(self._usages, self._firsts, strict=True) if first]
        return Usage(
            sum(usage.prompt_tokens for usage in prompts),
            sum(usage.completion_tokens for usage in self._usages),
            sum(usage.cached_tokens for usage in prompts),
            sum(usage.reasoning_tokens for usage in self._usages),
        )

    def count_unread(self, count: int) -> None:
        """Counts tokens and logprobs that wait for the reader, and raises if they are too many."""
        self._unread_size += count
        if self.is_bounded and self._unread_size > MAX_UNREAD:
            advice = "Read it faster" if self.streamed else "Stream it"
            raise RequestError(
                f"The answer has over {MAX_UNREAD:,} unsent tokens and log-probabilities. "
                f"{advice}, or ask for less.",
                code="answer_too_large",
            )

    def write(self, delta: Delta) -> None:
        if (unread := self._unread.setdefault(delta.index, delta)) is not delta:
            unread.extend(delta)
        self._usages[delta.index] = delta.usage
        if delta.finish_reason:
            self._unfinished -= 1
        if self.streamed or self.finished:
            self._changed.set()

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Yields all the deltas that are new. If `finished` is then true, they are the last."""
        while True:
            if self._unread:
                deltas, self._unread, self._unread_size = list(self._unread.values()), {}, 0
                yield deltas
            elif self.finished:
                return
            elif self.error:
                raise self.error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def whole(self) -> list[Delta]:
        """Waits for the end, and returns one delta for each choice, in order."""
        while not self.finished:
            if self.error:
                raise self.error
            self._changed.clear()
            await self._changed.wait()
        return [self._unread[index] for index in sorted(self._unread)]
