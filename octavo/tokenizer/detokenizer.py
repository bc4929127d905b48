"""Token ids to text, a few at a time, ending at stop strings. A stream's state travels with it."""

import bisect
import codecs
import functools
import re
import typing
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from octavo.tokenizer.vocabulary import Shown, TokenBytes

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_REMEMBERED = 256
_PLACEHOLDER = re.compile("[\\ud800-\\udfff]")


class DecodeState(NamedTuple):
    partial: bytes = b""  # of a character that the next token may complete
    held: str = ""  # text that may turn out to begin a stop string


class DecodeJob(NamedTuple):
    tokens: list[int]
    state: DecodeState
    stops: tuple[str, ...]  # none of them empty
    final: bool
    unstoppable: int = 0  # no stop string begins in so many of the first tokens
    shown: Shown = "none"
    spelled: Collection[int] | None = None  # ids whose bytes are wanted, along with `offsets`
    end: int | None = None  # the end token after `tokens`: no text, but it may end a stop string


class Decoded(NamedTuple):
    text: str
    state: DecodeState
    stopped_after: int | None = None  # how many of the tokens it took to complete a stop string
    stop: str | None = None
    offsets: list[int] | None = None  # where each token begins, from the start of `text`
    spellings: dict[int, bytes] | None = None
    end_text: str = ""  # of the job's end token, unless a stop string cut the answer short


class _Placeholders(NamedTuple):
    """Lets stop strings match special tokens that the text leaves out."""

    of_token: dict[int, str]  # a lone surrogate for each, which no decoded text has
    stops: dict[str, str]  # each stop string, by itself and by its spelling with placeholders


class IncrementalDetokenizer:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._bytes = {shown: TokenBytes(tokenizer, shown) for shown in typing.get_args(Shown)}
        added = tokenizer.get_added_tokens_decoder().items()
        self._special_ids = {token.content: index for index, token in added if token.special}
        names = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._placeholders = functools.lru_cache(_REMEMBERED)(self._find_placeholders)

    def __call__(self, job: DecodeJob) -> Decoded:
        decoded = self._decode(job)
        if job.end is None or decoded.stop is not None:
            return decoded
        end_text = self._bytes["all"][job.end].decode(errors="replace")
        # A stop string that is the end token alone cuts nothing: the model has ended by itself.
        if longer := {stop for stop in job.stops if stop.endswith(end_text)} - {end_text}:
            with_end = self._decode(job._replace(tokens=[*job.tokens, job.end]))
            if with_end.stop in longer:
                return with_end
        return decoded._replace(end_text=end_text)

    def _decode(self, job: DecodeJob) -> Decoded:
        token_bytes, hidden = self._bytes[job.shown], self._placeholders(job.stops, job.shown)
        if hidden.of_token:
            found = decode(token_bytes, job._replace(stops=tuple(hidden.stops)), hidden.of_token)
            decoded = _without_placeholders(found, hidden.stops)
        else:
            decoded = decode(token_bytes, job)
        if job.spelled is None:
            return decoded._replace(offsets=None)
        return decoded._replace(spellings={t: self._bytes["all"][t] for t in job.spelled})

    def _find_placeholders(self, stops: tuple[str, ...], shown: Shown) -> _Placeholders:
        named = {self._special_ids[name] for stop in stops for name in self._special.findall(stop)}
        hidden = sorted(token for token in named if not self._bytes[shown][token])
        of_token = dict(zip(hidden, map(chr, range(0xD800, 0xE000)), strict=False))

        def placeholder(name: re.Match[str]) -> str:
            return of_token.get(self._special_ids[name[0]], name[0])

        spelt = {self._special.sub(placeholder, stop): stop for stop in stops}
        return _Placeholders(of_token, spelt | {stop: stop for stop in stops})


def _without_placeholders(decoded: Decoded, stops: Mapping[str, str]) -> Decoded:
    places = [match.start() for match in _PLACEHOLDER.finditer(decoded.text + decoded.state.held)]
    return decoded._replace(
        text=_PLACEHOLDER.sub("", decoded.text),
        stop=decoded.stop and stops[decoded.stop],
        offsets=[at - bisect.bisect_left(places, at) for at in decoded.offsets or ()],
    )


def decode(
    token_bytes: Mapping[int, bytes], job: DecodeJob, placeholders: Mapping[int, str] | None = None
) -> Decoded:
    """However a stream's tokens are cut into jobs, the texts join to the same."""
    partial, text = job.state
    offsets: list[int] = []
    longest, floor = max(map(len, job.stops), default=0), 0

    def stopped(text: str, known: int, count: int) -> Decoded | None:
        """The first `known` characters hold no whole stop string."""
        cut = find_first(text, job.stops, max(floor, known - longest))
        if cut is None:
            return None
        stop = min((stop for stop in job.stops if text.startswith(stop, cut)), key=len)
        return Decoded(text[:cut], DecodeState(), count, stop, offsets)

    for count, token in enumerate(job.tokens, 1):
        offsets.append(len(text))
        partial += token_bytes[token]
        piece, used = codecs.utf_8_decode(partial, "replace", False)
        text += piece + placeholders.get(token, "") if placeholders else piece
        partial = partial[used:]
        if count <= job.unstoppable:
            floor = len(text)
        elif longest and (found := stopped(text, offsets[-1], count)):
            return found
    if job.final:
        whole = text + partial.decode(errors="replace")
        found = stopped(whole, len(text), len(job.tokens))
        return found or Decoded(whole, DecodeState(), offsets=offsets)
    cut = floor + find_opening(text[floor:], job.stops)
    return Decoded(text[:cut], DecodeState(partial, text[cut:]), offsets=offsets)


def find_first(text: str, marks: tuple[str, ...], start: int = 0) -> int | None:
    return min((at for mark in marks if (at := text.find(mark, start)) >= 0), default=None)


def find_opening(text: str, marks: tuple[str, ...]) -> int:
    """Where the longest ending of `text` that begins a mark starts."""
    first = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1), first)
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1, first)
        first = first if at < 0 else at
    return first
