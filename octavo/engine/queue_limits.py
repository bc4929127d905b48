"""Decides whether a full queue still takes a request, so that one client cannot fill it for all."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from octavo.engine.fair_queue import is_clearly_larger


class Queued(NamedTuple):
    """Something in the queue. Its size is in the unit of the limit: tokens, or sequences."""

    tenant: str
    group: str
    size: int


def fits_beside_largest(newcomer: Queued, queue: Iterable[Queued], limit: int) -> bool:
    """Whether the limit holds without one tenant or request that is clearly larger.

    Just one is left out, the largest, so the queue stays bounded.
    """
    tenants, groups = collections.Counter[str](), collections.Counter[str]()
    for tenant, group, size in queue:
        tenants[tenant] += size
        if tenant == newcomer.tenant:
            groups[group] += size
    total, left_out = tenants.total() + newcomer.size, 0
    for sizes, own in (tenants, newcomer.tenant), (groups, newcomer.group):
        largest = max(sizes.values(), default=0)
        if is_clearly_larger(largest, sizes[own] + newcomer.size):
            left_out = max(left_out, largest)
    return total - left_out <= limit
