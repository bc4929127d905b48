"""The n-gram proposer (prompt lookup decoding).

It finds the last place where a sequence's final n-gram occurred before, and proposes the tokens
that followed it there.
"""

from array import array
from collections.abc import Iterator

_NGRAM_LENGTHS = 1, 2, 4, 8, 16  # that a search tries
# How often a draft token is accepted, until a sequence has shown its own rates. There is one for
# each bucket of match lengths: 0, 1, 2 to 3, 4 to 7, 8 to 15, and more.
_PRIORS = 0.0, 0.15, 0.35, 0.6, 0.8, 0.92
_PRIOR_WEIGHT = 4  # a prior counts as much as this many observed tokens
_DECAY = 0.95  # of a bucket's counts, with each new observation


class NgramProposer:
    """Proposes draft tokens for one sequence, and learns how often they would be accepted.

    Every new token shows whether a draft would have been right, so learning needs no drafts.
    """

    def __init__(self) -> None:
        self._seen = 0  # how many of the sequence's tokens it has read
        # The `_matched` tokens before index `_source` are the same as the sequence's last ones.
        self._source = self._matched = 0
        self._hits, self._tries = [0.0] * len(_PRIORS), [0.0] * len(_PRIORS)

    def update(self, tokens: "array[int]", known: int) -> None:
        """Reads up to the first `known` tokens. It extends the match, or searches for a new one."""
        for at in range(self._seen, known):
            if not self._matched:
                break
            bucket, is_hit = _bucket(self._matched), tokens[self._source] == tokens[at]
            self._hits[bucket] = _DECAY * self._hits[bucket] + (1 if is_hit else 0)
            self._tries[bucket] = _DECAY * self._tries[bucket] + 1
            self._source, self._matched = self._source + 1, (self._matched + 1 if is_hit else 0)
        if known > self._seen and not self._matched:
            self._search(tokens, known)
        self._seen = known

    def propose(self, tokens: "array[int]") -> Iterator[tuple[int, float]]:
        """Yields draft tokens, each with its chance of acceptance if all before it are accepted.

        If there is a match they never end: at the sequence's end they start over, as a loop would.
        """
        matched, at = self._matched, self._source
        while matched:
            bucket = _bucket(matched)
            hits = self._hits[bucket] + _PRIOR_WEIGHT * _PRIORS[bucket]
            yield tokens[at], hits / (self._tries[bucket] + _PRIOR_WEIGHT)
            matched, at = matched + 1, (at + 1 if at + 1 < self._seen else self._source)

    def _search(self, tokens: "array[int]", known: int) -> None:
        """Finds the latest earlier occurrence of the longest final n-gram that has one."""
        text, size, source = tokens.tobytes(), tokens.itemsize, known - 1
        for length in _NGRAM_LENGTHS:
            ngram = text[max(known - length, 0) * size : known * size]
            found = text.rfind(ngram, 0, source * size)
            while found > 0 and found % size:  # a match of bytes that begins inside a token
                found = text.rfind(ngram, 0, found + len(ngram) - 1)
            if found < 0:
                break
            self._source = source = found // size + length
            self._matched = length


def _bucket(matched: int) -> int:
    """Returns a match length's index in `_PRIORS`."""
    return min(matched.bit_length(), len(_PRIORS) - 1)
