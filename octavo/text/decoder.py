"""Token ids to text, a few at a time, ending at stop strings. A stream's state travels with it."""

import codecs
from collections.abc import Mapping
from typing import NamedTuple


class DecodeState(NamedTuple):
    partial: bytes = b""  # of a character that the next token may complete
    held: str = ""  # text that may turn out to begin a stop string


class DecodeJob(NamedTuple):
    tokens: list[int]
    state: DecodeState
    stops: tuple[str, ...]  # none of them empty
    final: bool


class Decoded(NamedTuple):
    text: str
    state: DecodeState
    stopped_after: int | None = None  # how many of the tokens it took to complete a stop string


def decode(token_bytes: Mapping[int, bytes], job: DecodeJob) -> Decoded:
    """However a stream's tokens are cut into jobs, the texts join to the same."""
    partial, text = job.state
    longest = max(map(len, job.stops), default=0)
    for count, token in enumerate(job.tokens, 1):
        partial += token_bytes[token]
        piece, used = codecs.utf_8_decode(partial, "replace", False)
        start, text, partial = max(0, len(text) - longest), text + piece, partial[used:]
        if (cut := _find_stop(text, job.stops, start)) is not None:
            return Decoded(text[:cut], DecodeState(), count)
    if job.final:
        text += partial.decode(errors="replace")
        cut = _find_stop(text, job.stops, max(0, len(text) - longest - len(partial)))
        return Decoded(text[:cut], DecodeState(), None if cut is None else len(job.tokens))
    cut = min((_find_opening(text, stop) for stop in job.stops), default=len(text))
    return Decoded(text[:cut], DecodeState(partial, text[cut:]))


def _find_stop(text: str, stops: tuple[str, ...], start: int) -> int | None:
    return min((at for stop in stops if (at := text.find(stop, start)) >= 0), default=None)


def _find_opening(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
