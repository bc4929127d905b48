"""Bad words: bans sequences of tokens, by masking the token that would complete one."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from octavo.engine.sampling_params import TokenSequences

_CACHED_INDEXES = 32


class BadWords(NamedTuple):
    """The banned sequences, and as many of the output's last tokens as could begin one."""

    endings: Mapping[tuple[int, ...], list[int]]  # the last tokens, by all that come before them
    lengths: list[int]  # of those keys, in ascending order
    recent: tuple[int, ...]

    @classmethod
    def of(cls, sequences: TokenSequences, before: Sequence[int]) -> "BadWords":
        """Returns the state at the start of an output. A banned sequence may begin in `before`."""
        endings, lengths = _build_index(sequences)
        return cls(endings, lengths, _last(before, lengths[-1]))

    def after(self, token: int) -> "BadWords":
        """Returns the state after one more token."""
        return BadWords(self.endings, self.lengths, _last((*self.recent, token), self.lengths[-1]))

    def banned(self) -> list[int]:
        """Returns the tokens that may not come next."""
        prefixes = (_last(self.recent, size) for size in self.lengths if size <= len(self.recent))
        return [token for prefix in prefixes for token in self.endings.get(prefix, ())]


@functools.lru_cache(_CACHED_INDEXES)
def _build_index(sequences: TokenSequences) -> tuple[dict[tuple[int, ...], list[int]], list[int]]:
    """Returns the `endings` and `lengths` of `BadWords`."""
    endings: dict[tuple[int, ...], list[int]] = {}
    for sequence in sequences:
        endings.setdefault(sequence[:-1], []).append(sequence[-1])
    return endings, sorted(set(map(len, endings)))


def _last(tokens: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(tokens[-count:]) if count else ()
