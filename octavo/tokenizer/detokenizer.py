"""Incremental detokenization: turns a stream's token ids into text, and ends it at a stop string.

The detokenizer keeps nothing between calls. A stream's state comes with each job and goes back with
each result, so any replica can decode the next chunk.
"""

import bisect
import codecs
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, get_args

from octavo.tokenizer import stop_strings
from octavo.tokenizer.vocabulary import TokenBytes, VisibleTokens

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class DecodeState(NamedTuple):
    """What one chunk of a stream leaves for the next."""

    partial: bytes = b""  # the first bytes of a character that the next token may complete
    held: str = ""  # text that may turn out to begin a stop string


class DecodeJob(NamedTuple):
    """The next chunk of one stream's tokens, to decode."""

    tokens: list[int]
    state: DecodeState
    stops: tuple[str, ...]  # none of them empty
    final: bool  # whether the stream ends here, so that nothing may be held back
    min_tokens_left: int = 0  # no stop string may begin within this many of the first tokens
    visible: VisibleTokens = "none"
    # The ids whose bytes to return, for logprobs. Unless it is None, `offsets` are returned too.
    bytes_wanted: Collection[int] | None = None
    # The EOS or stop token after `tokens`. It adds no text, but it may complete a stop string.
    end_token: int | None = None


class Decoded(NamedTuple):
    """The text of one chunk. If a stop string was found, the text ends just before it."""

    text: str
    state: DecodeState
    stopped_after: int | None = None  # how many of the tokens it took to complete a stop string
    stop: str | None = None
    offsets: list[int] | None = None  # where each token begins, from the start of `text`
    token_bytes: dict[int, bytes] | None = None  # of the job's `bytes_wanted`
    end_text: str = ""  # of the job's end token, unless a stop string cut the answer short


class IncrementalDetokenizer:
    """Decodes jobs for one model. It adds the handling of special tokens to `decode`."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._bytes = {each: TokenBytes(tokenizer, each) for each in get_args(VisibleTokens)}
        self._stops = {each: stop_strings.SpecialTokenStops(b) for each, b in self._bytes.items()}

    def __call__(self, job: DecodeJob) -> Decoded:
        decoded = self._decode(job)
        if job.end_token is None or decoded.stop is not None:
            return decoded
        end_text = self._bytes["all"][job.end_token].decode(errors="replace")
        # A stop string that is the end token alone cuts nothing: the model has ended by itself.
        if longer := {stop for stop in job.stops if stop.endswith(end_text)} - {end_text}:
            with_end = self._decode(job._replace(tokens=[*job.tokens, job.end_token]))
            if with_end.stop in longer:
                return with_end
        return decoded._replace(end_text=end_text)

    def _decode(self, job: DecodeJob) -> Decoded:
        """Decodes the job's `tokens`, without its end token."""
        token_bytes = self._bytes[job.visible]
        placeholders, stops = self._stops[job.visible].placeholders(job.stops)
        if placeholders:
            decoded = decode(token_bytes, job._replace(stops=tuple(stops)), placeholders)
            decoded = _without_placeholders(decoded, stops)
        else:
            decoded = decode(token_bytes, job)
        if job.bytes_wanted is None:
            return Decoded(decoded.text, decoded.state, decoded.stopped_after, decoded.stop)
        return decoded._replace(token_bytes={t: self._bytes["all"][t] for t in job.bytes_wanted})


def decode(
    token_bytes: Mapping[int, bytes], job: DecodeJob, placeholders: Mapping[int, str] | None = None
) -> Decoded:
    """Decodes one chunk. The joined text is the same however a stream is cut into chunks."""
    partial, text = job.state
    offsets: list[int] = []
    longest = max(map(len, job.stops), default=0)
    find_first, find_partial_match = stop_strings.find_first, stop_strings.find_partial_match
    if placeholders:
        find_first = stop_strings.find_first_across_placeholders
        find_partial_match = stop_strings.find_partial_match_across_placeholders
        # A match may span every placeholder, whether held back or of this chunk.
        longest += len(text) + sum(token in placeholders for token in job.tokens)
    earliest = 0  # where a stop string may begin, given `min_tokens`
    for count, token in enumerate(job.tokens, 1):
        offsets.append(len(text))
        partial += token_bytes[token]
        piece, used = codecs.utf_8_decode(partial, "replace", False)
        text += (piece + placeholders.get(token, "")) if placeholders else piece
        partial = partial[used:]
        if count <= job.min_tokens_left:
            earliest = len(text)
        elif job.stops:
            # The text before this token has been searched, so a match must reach into the token.
            start = max(earliest, offsets[-1] - longest)
            if match := find_first(text, job.stops, start):
                return Decoded(text[: match[0]], DecodeState(), count, match[1], offsets)
    if not job.final:
        cut = earliest + find_partial_match(text[earliest:], job.stops)
        return Decoded(text[:cut], DecodeState(partial, text[cut:]), offsets=offsets)
    # An unfinished character becomes U+FFFD, which may complete a stop string too.
    start = max(earliest, len(text) - longest)
    text += partial.decode(errors="replace")
    if match := find_first(text, job.stops, start):
        return Decoded(text[: match[0]], DecodeState(), len(job.tokens), match[1], offsets)
    return Decoded(text, DecodeState(), offsets=offsets)


def _without_placeholders(decoded: Decoded, stops: Mapping[str, str]) -> Decoded:
    """Takes the placeholders of `SpecialTokenStops` out of the text, the stop and the offsets."""
    matches = stop_strings.PLACEHOLDER.finditer(decoded.text + decoded.state.held)
    places = [match.start() for match in matches]
    return decoded._replace(
        text=stop_strings.PLACEHOLDER.sub("", decoded.text),
        stop=decoded.stop and stops[decoded.stop],
        offsets=[at - bisect.bisect_left(places, at) for at in decoded.offsets or ()],
    )
