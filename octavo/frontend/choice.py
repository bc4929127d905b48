"""Builds one answer's deltas from token ids: its text, logprobs, usage and finish reason.

The detokenizer is stateless, so its state for the answer is kept here and sent with each job.
"""

import bisect
import itertools
import operator

from octavo.engine.types import FinishReason, Logprobs, Output
from octavo.frontend.types import Alternative, Delta, Finish, GenerationRequest, TokenLogprob, Usage
from octavo.tokenizer.detokenizer import Decoded, DecodeJob, DecodeState
from octavo.tokenizer.parsers.output_parser import OutputParser
from octavo.tokenizer.types import Encoded, Piece
from octavo.tokenizer.vocabulary import VisibleTokens

_OFFSET = operator.attrgetter("offset")


class Choice:
    """One of a request's answers.

    `receive` takes engine output at any time. `take_job` turns all of it so far into a job for the
    detokenizer, and `write` must get that job's result before the next job is taken.
    """

    def __init__(
        self,
        index: int,
        request: GenerationRequest,
        encoded: Encoded,
        default_stops: tuple[str, ...] = (),
    ) -> None:
        self.usage = Usage(len(encoded.ids))
        self.finish_reason: FinishReason | None = None  # from the engine, or `abort` if cancelled
        self.output_tokens: list[int] = []  # every token that an engine has given
        self.stops = request.stops + default_stops + encoded.stops
        self._kept_stops = request.stops + default_stops if request.keep_stop else ()
        self.index, self.label = index, request.label
        self._request, self._prompt = request, encoded.ids
        self._echo = encoded.echo  # until it is written
        self._parser = OutputParser(encoded.syntax) if encoded.syntax and request.parsed else None
        unconstrained: VisibleTokens = "reasoning" if self._parser else "none"
        self._visible: VisibleTokens = "markers" if encoded.grammar else unconstrained
        self._state, self._length = DecodeState(), 0  # the text's length so far, without an echo
        self._tokens: list[int] = []  # these and their logprobs are not yet in a job
        self._logprobs: list[Logprobs] = []
        self._prompt_logprobs: tuple[Logprobs, ...] = ()
        self._owes_prompt_logprobs = request.prompt_logprobs is not None
        self._taken: tuple[list[int], list[Logprobs], FinishReason | None] = [], [], None
        self._unreported: list[int] = []  # decoded tokens that have made no delta yet
        self._held_logprobs: list[TokenLogprob] = []  # of tokens whose text may begin a stop string
        self._offsets: list[int] = []  # each token's text offset, kept until the reasoning ends
        self._echo_length = len(encoded.echo.text) if encoded.echo else 0

    def receive(self, output: Output) -> int:
        """Stores engine output, and returns how many tokens and log-probabilities it holds."""
        if not self.output_tokens:  # usage reports the first generator's cache hits only
            self.usage = self.usage._replace(cached_tokens=output.cached_tokens)
        self.output_tokens += output.tokens
        self._tokens += output.tokens
        self.finish_reason = output.finish_reason
        if self._request.top_logprobs is not None:
            self._logprobs += output.logprobs
        self._prompt_logprobs += output.prompt_logprobs
        logprobs = len(output.logprobs) + len(output.prompt_logprobs)
        alternatives = max(self._request.top_logprobs or 0, self._request.prompt_logprobs or 0)
        return len(output.tokens) + logprobs * (1 + alternatives)

    def take_job(self) -> DecodeJob:
        """Returns the job that decodes the tokens received since the last one."""
        tokens, logprobs, reason = self._taken = self._tokens, self._logprobs, self.finish_reason
        self._tokens, self._logprobs = [], []
        bytes_wanted: set[int] | None = set() if self._thinking else None
        if self._request.top_logprobs is not None or self._owes_prompt_logprobs:
            every = itertools.chain(logprobs, self._prompt_logprobs)
            bytes_wanted = {token for each in every for token, _ in each.top_logprobs}
            bytes_wanted.update(
                tokens, self._prompt if self._echo or self._owes_prompt_logprobs else ()
            )
        # An end token is no part of the text, unless the client named it and asked to keep it.
        kept = self._request.stop_token_ids if self._request.keep_stop else ()
        end = tokens[-1] if reason == "stop" and tokens[-1] not in kept else None
        return DecodeJob(
            tokens if end is None else tokens[:-1],
            self._state,
            self.stops,
            reason is not None,
            (self._request.min_tokens or 0) - self.usage.completion_tokens,
            self._visible if self._request.skip_special_tokens else "all",
            bytes_wanted,
            end,
        )

    def write(self, decoded: Decoded) -> Delta | None:
        """Takes the last job's result, and returns a delta unless there is nothing to show yet."""
        (tokens, logprobs, reason), text = self._taken, decoded.text
        stop: str | int | None = tokens[-1] if reason == "stop" else None
        if decoded.stop is not None:
            tokens, reason, stop = tokens[: decoded.stopped_after], "stop", decoded.stop
        if (ending := decoded.stop or decoded.end_text) in self._kept_stops:
            text += ending
        assert reason != "error"
        finish: Finish | None = reason
        pieces, token_logprobs = self._echoed(decoded) if self._echo else ([], [])
        prompt_logprobs = self._scored_prompt(decoded) if self._owes_prompt_logprobs else []
        self._prompt_logprobs = ()
        offsets = [self._length + offset for offset in decoded.offsets] if decoded.offsets else []
        self._state, self._length = decoded.state, self._length + len(text)
        if logprobs:
            token_logprobs += self._release_logprobs(
                tokens, logprobs, offsets, decoded, finish is not None
            )
        elif finish and decoded.stop is None:
            token_logprobs += self._held_logprobs
        self._unreported += tokens
        prompt, completion, cached, reasoning = self.usage
        self.usage = Usage(prompt, completion + len(tokens), cached, reasoning)
        if self._parser:
            pieces += self._parse(self._parser, text, offsets, finish is not None)
            finish = "tool_calls" if finish == "stop" and self._parser.has_tool_calls else finish
        elif text:
            pieces.append(Piece("text", text))
        if not (pieces or token_logprobs or prompt_logprobs or finish):
            return None
        tokens, self._unreported = self._unreported, []
        return Delta(
            self.index, self.usage, pieces, tokens, token_logprobs, finish, stop, prompt_logprobs
        )

    @property
    def _thinking(self) -> bool:
        return self._parser is not None and self._parser.reasoning_end is None

    def _parse(
        self, parser: OutputParser, text: str, offsets: list[int], final: bool
    ) -> list[Piece]:
        """Splits text into reasoning, text and tool calls, and counts the reasoning tokens."""
        if not self._thinking:
            return parser.feed(text, final)
        self._offsets += offsets
        pieces = parser.feed(text, final)
        if parser.reasoning_end is not None:
            count = bisect.bisect_left(self._offsets, parser.reasoning_end)
            self.usage, self._offsets = self.usage._replace(reasoning_tokens=count), []
        return pieces

    def _echoed(self, decoded: Decoded) -> tuple[list[Piece], list[TokenLogprob]]:
        """Returns the prompt's text and logprobs, which open the answer when `echo` is set."""
        echo, self._echo, count = self._echo, None, self._request.top_logprobs
        assert echo
        token_logprobs = []
        if echo.offsets and count is not None:
            rows = zip(self._prompt, echo.offsets, (None, *self._prompt_logprobs), strict=False)
            token_logprobs = [_token_logprob(*row, decoded, count) for row in rows]
        return [Piece("text", echo.text)], token_logprobs

    def _scored_prompt(self, decoded: Decoded) -> list[TokenLogprob]:
        """Returns what `prompt_logprobs` asks for: an entry for each of the prompt's tokens."""
        self._owes_prompt_logprobs, count = False, self._request.prompt_logprobs
        rows = zip(self._prompt, (None, *self._prompt_logprobs), strict=False)
        return [_token_logprob(token, 0, found, decoded, count) for token, found in rows]

    def _release_logprobs(
        self,
        tokens: list[int],
        logprobs: list[Logprobs],
        offsets: list[int],
        decoded: Decoded,
        end: bool,
    ) -> list[TokenLogprob]:
        """Returns the logprobs of the tokens whose text has been sent, and holds back the rest.

        Sent earlier, they would show the client the start of a stop string.
        """
        for_ids = self._request.logprobs_for_ids
        for token, each, offset in itertools.zip_longest(tokens, logprobs[: len(tokens)], offsets):
            place = self._echo_length + (self._length if offset is None else offset)
            entry = _token_logprob(token, place, each, decoded, self._request.top_logprobs)
            self._held_logprobs.append(entry._replace(ends=offset is None and not for_ids))
        held, count = self._held_logprobs, len(self._held_logprobs)
        if not for_ids and (not end or decoded.stop is not None):
            count = bisect.bisect_left(held, self._echo_length + self._length, key=_OFFSET)
        self._held_logprobs = held[count:]
        return held[:count]


def _token_logprob(
    token: int, offset: int, found: Logprobs | None, decoded: Decoded, alternatives: int | None
) -> TokenLogprob:
    spelt = decoded.token_bytes or {}
    if found is None:
        return TokenLogprob(token, spelt[token], offset, None, [])
    top = [Alternative(id, spelt[id], value) for id, value in found.top_logprobs[:alternatives]]
    return TokenLogprob(token, spelt[token], offset, found.logprob, top, found.rank)
