"""Bans sequences of tokens, by masking the token that would complete one."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from octavo.engine.sampling_params import TokenSequences

_REMEMBERED = 32


class _Index(NamedTuple):
    endings: Mapping[tuple[int, ...], list[int]]  # the last tokens, by all that come before them
    lengths: list[int]  # of those keys, in ascending order


class BadWords(NamedTuple):
    """The banned sequences, and as many of an answer's last tokens as could begin one."""

    words: _Index
    recent: tuple[int, ...]

    @classmethod
    def of(cls, sequences: TokenSequences, before: Sequence[int]) -> "BadWords":
        words = _index(sequences)
        return cls(words, _last(before, words.lengths[-1]))

    def after(self, token: int) -> "BadWords":
        return BadWords(self.words, _last((*self.recent, token), self.words.lengths[-1]))

    def banned(self) -> list[int]:
        """The tokens that may not come next."""
        endings, lengths = self.words
        heads = (_last(self.recent, length) for length in lengths if length <= len(self.recent))
        return [token for head in heads for token in endings.get(head, ())]


@functools.lru_cache(_REMEMBERED)
def _index(sequences: TokenSequences) -> _Index:
    endings: dict[tuple[int, ...], list[int]] = {}
    for sequence in sequences:
        endings.setdefault(sequence[:-1], []).append(sequence[-1])
    return _Index(endings, sorted(set(map(len, endings))))


def _last(tokens: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(tokens[-count:]) if count else ()
