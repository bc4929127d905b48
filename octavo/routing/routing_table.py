"""What the policies remember. All who route to one pool should ask the same tables."""

import collections
from collections.abc import Collection, Sequence

import xxhash

MAX_KEYS = 100_000
MARKS_PER_REPLICA = 16_384
UNIT = 64  # bytes: 16 token ids, or the text of about as many tokens
_MAX_HOLDERS = 128


def marks_of(prompt: bytes) -> dict[int, int]:
    """The hashes of some prefixes, with their lengths in units. Longer ones lie further apart."""
    hashed, marks, units, view = xxhash.xxh3_64(), {}, 0, memoryview(prompt)
    while (end := units + max(1, units // 6)) * UNIT <= len(view):
        hashed.update(view[units * UNIT : end * UNIT])
        marks[hashed.intdigest()] = units = end
    return marks


class Tables:
    """Each forgets what was used least recently."""

    def __init__(self, most_replicas: int) -> None:
        self._most_marks = MARKS_PER_REPLICA * most_replicas
        self._keys: collections.OrderedDict[bytes, str] = collections.OrderedDict()
        self._holders: collections.OrderedDict[int, tuple[str, ...]] = collections.OrderedDict()

    def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        """The replica that a key sticks to."""
        replica = self._keys.pop(key, proposed)
        self._keys[key] = replica if replica in running else proposed
        if len(self._keys) > MAX_KEYS:
            self._keys.popitem(last=False)
        return self._keys[key]

    def longest(self, marks: Sequence[int]) -> dict[str, int]:
        """For each replica, the last of the marks that it has been sent."""
        return {replica: mark for mark in marks for replica in self._holders.get(mark, ())}

    def note(self, marks: Sequence[int], replica: str) -> None:
        for mark in reversed(marks):
            holders = self._holders.pop(mark, ())
            if replica not in holders:
                holders = (replica, *holders[: _MAX_HOLDERS - 1])
            self._holders[mark] = holders
        while len(self._holders) > self._most_marks:
            self._holders.popitem(last=False)
