"""Guesses that a text goes on as it did the last time that it ended the same way."""

from array import array
from collections.abc import Iterator

# How often such a guess is right, before a text has shown its own habits. By the bit length of how
# many tokens match: 1, 2 to 3, 4 to 7, 8 to 15, and more.
_PRIORS = 0.0, 0.15, 0.35, 0.6, 0.8, 0.92
_PRIOR_WEIGHT, _MEMORY = 4, 0.95
_SEARCHED = 1, 2, 4, 8, 16  # lengths of the ending


class Lookup:
    """Every token tells whether a guess would have been right, so learning that costs no draft."""

    def __init__(self) -> None:
        self._seen = 0
        self._source = self._matched = 0  # the `matched` tokens before `source` end the text too
        self._hits, self._tries = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)

    def follow(self, tokens: "array[int]", known: int) -> None:
        for at in range(self._seen, known):
            if not self._matched:
                break
            kind, hit = _kind(self._matched), tokens[self._source] == tokens[at]
            self._hits[kind] = _MEMORY * self._hits[kind] + hit
            self._tries[kind] = _MEMORY * self._tries[kind] + 1
            self._source, self._matched = self._source + 1, (self._matched + 1) * hit
        if known > self._seen and not self._matched:
            self._search(tokens, known)
        self._seen = known

    def guesses(self, tokens: "array[int]") -> Iterator[tuple[int, float]]:
        """Each with its chance if all before it are right. At the text's end they start over."""
        matched, at = self._matched, self._source
        while matched:
            kind = _kind(matched)
            hits = self._hits[kind] + _PRIOR_WEIGHT * _PRIORS[kind]
            yield tokens[at], hits / (self._tries[kind] + _PRIOR_WEIGHT)
            matched, at = matched + 1, at + 1 if at + 1 < self._seen else self._source

    def _search(self, tokens: "array[int]", known: int) -> None:
        text, size, source = tokens.tobytes(), tokens.itemsize, known - 1
        for length in _SEARCHED:
            ending = text[max(known - length, 0) * size : known * size]
            found = text.rfind(ending, 0, source * size)
            while found > 0 and found % size:
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found < 0:
                break
            self._source = source = found // size + length
            self._matched = length


def _kind(matched: int) -> int:
    return min(matched.bit_length(), len(_PRIORS) - 1)
