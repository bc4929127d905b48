"""Token ids to text, a few at a time, ending at stop strings. A stream's state travels with it."""

import codecs
import collections
import typing
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from octavo.text.vocabulary import Shown, TokenBytes

if TYPE_CHECKING:
    from tokenizers import Tokenizer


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


class Decoded(NamedTuple):
    text: str
    state: DecodeState
    stopped_after: int | None = None  # how many of the tokens it took to complete a stop string
    stop: str | None = None
    offsets: list[int] | None = None  # where each token begins, from the start of `text`
    spellings: dict[int, bytes] | None = None


class Decoder:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._bytes = {shown: TokenBytes(tokenizer, shown) for shown in typing.get_args(Shown)}
        added = tokenizer.get_added_tokens_decoder().items()
        self._special_ids = {token.content: index for index, token in added if token.special}

    def __call__(self, job: DecodeJob) -> Decoded:
        token_bytes: Mapping[int, bytes] = self._bytes[job.shown]
        # A special token is left out of the text, but must be seen where it is a stop string.
        if stops := {self._special_ids[s]: s.encode() for s in job.stops if s in self._special_ids}:
            token_bytes = collections.ChainMap(stops, self._bytes[job.shown])
        decoded = decode(token_bytes, job)
        if job.spelled is None:
            return decoded._replace(offsets=None)
        return decoded._replace(spellings={t: self._bytes["all"][t] for t in job.spelled})


def decode(token_bytes: Mapping[int, bytes], job: DecodeJob) -> Decoded:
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
        text += piece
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
