"""What the routing policies remember: each sticky key's replica, and who was sent each prefix."""

import collections
from array import array
from collections.abc import Collection, Sequence

import xxhash

from octavo.engine.types import Request

MAX_KEYS = 100_000
PREFIXES_PER_REPLICA = 16_384
UNIT_BYTES = 64  # the unit of a prefix's length: 16 token ids, or the text of about as many tokens
_MAX_HOLDERS = 128  # replicas remembered for one prefix


def routing_bytes(request: Request) -> bytes:
    """Returns the bytes whose prefixes `cache_aware` routing compares.

    As in the prefix cache, requests with different adapters or cache salts share no prefix, and
    those with different images share none past the images' start.
    """
    scope = request.adapter, request.cache_salt
    salt = xxhash.xxh3_64_digest(repr(scope).encode()) if any(scope) else b""
    try:
        ids = array("i", request.prompt)
    except OverflowError:  # a token id out of range, which the engine will refuse
        return b""
    for span in request.spans:
        ids[span.start] = xxhash.xxh32_intdigest(span.content_hash) >> 1
    return salt + ids.tobytes()


def prefix_hashes(prompt: bytes) -> dict[int, int]:
    """Maps the hashes of some prefixes of a prompt to their lengths in units, shortest first.

    Each prefix is about a sixth longer than the last, so a long prompt still has only a few dozen.
    """
    hasher, lengths, units, view = xxhash.xxh3_64(), {}, 0, memoryview(prompt)
    while (end := units + max(1, units // 6)) * UNIT_BYTES <= len(view):
        hasher.update(view[units * UNIT_BYTES : end * UNIT_BYTES])
        lengths[hasher.intdigest()] = units = end
    return lengths


class RoutingTable:
    """One pool's sticky keys and prefixes, each kept as an LRU cache.

    All callers that route to a pool should use the same table.
    """

    def __init__(self, max_replicas: int) -> None:
        self._max_prefixes = PREFIXES_PER_REPLICA * max_replicas
        self._keys: collections.OrderedDict[bytes, str] = collections.OrderedDict()
        self._holders: collections.OrderedDict[int, tuple[str, ...]] = collections.OrderedDict()

    def claim(self, key: bytes, proposed: str, running: Collection[str]) -> str:
        """Returns a key's replica. It becomes `proposed` if the key has none that is running."""
        replica = self._keys.pop(key, proposed)
        self._keys[key] = replica if replica in running else proposed
        if len(self._keys) > MAX_KEYS:
            self._keys.popitem(last=False)
        return self._keys[key]

    def longest(self, prefixes: Sequence[int]) -> dict[str, int]:
        """Returns, for each replica, the last of these prefix hashes that it has been sent."""
        return {replica: each for each in prefixes for replica in self._holders.get(each, ())}

    def record(self, prefixes: Sequence[int], replica: str) -> None:
        """Records that a replica was sent these prefixes. The longest are evicted first."""
        for prefix in reversed(prefixes):
            holders = self._holders.pop(prefix, ())
            if replica not in holders:
                holders = (replica, *holders[: _MAX_HOLDERS - 1])
            self._holders[prefix] = holders
        while len(self._holders) > self._max_prefixes:
            self._holders.popitem(last=False)
