"""Decides whether a full queue still takes a request, so that one client cannot fill it for all."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from octavo.engine.fair_queue import is_clearly_larger


class Queued(NamedTuple):
    """An entry in a queue. Its size is in the unit of the limit: tokens, or sequences."""

    tenant: str
    group: str
    size: int


def fits_beside_largest(entry: Queued, queue: Iterable[Queued], limit: int) -> bool:
    """Returns whether the queue stays within `limit`, not counting one clearly larger client.

    That is the largest tenant, or the largest group of the new entry's own tenant. Only one is
    left out, so the queue stays bounded.
    """
    tenants, groups = collections.Counter[str](), collections.Counter[str]()
    for tenant, group, size in queue:
        tenants[tenant] += size
        if tenant == entry.tenant:
            groups[group] += size
    total, left_out = tenants.total() + entry.size, 0
    for sizes, own in (tenants, entry.tenant), (groups, entry.group):
        largest = max(sizes.values(), default=0)
        if is_clearly_larger(largest, sizes[own] + entry.size):
            left_out = max(left_out, largest)
    return total - left_out <= limit
