"""A queue that is fair between tenants, and between the groups of each tenant.

A tenant is one API key. A group is all the prompts and choices that a client asked for in one call.
So neither a busy tenant nor a call with a thousand prompts can starve the others.
`fits_beside_largest` applies a queue's size limit fairly, so that one client cannot lock the others
out by filling the queue. Throughout, "clearly larger" means at least twice as large.
"""

import bisect
import collections
import heapq
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from octavo.engine.types import Request

_clock = itertools.count()  # a logical clock, which orders arrivals and turns
_by_key = operator.attrgetter("key")
by_order = operator.attrgetter("order")


class QueueOrder(NamedTuple):
    """A request's place in line before fairness is considered. Lower goes first."""

    priority: int
    is_new: bool  # False for an answer resumed after a failover, so that it goes first
    arrival: int

    @classmethod
    def of(cls, request: Request) -> "QueueOrder":
        """Ranks a request that arrives now."""
        return cls(request.priority, not request.output_tokens, next(_clock))


class Member(Protocol):
    """What a `FairQueue` holds: a sequence, or a prompt that waits for a prefill replica."""

    tenant: str
    group: str
    order: QueueOrder


M = TypeVar("M", bound=Member)


class Imbalance(NamedTuple, Generic[M]):
    """Two tenants, or two groups of one tenant, of which one runs clearly more than the other."""

    own: Collection[M]  # what runs on the smaller side
    larger: list[M]  # what runs on the larger side, without those of a more urgent priority


def group_of(request: Request) -> str:
    """Returns the name of a request's group. A request without one is a group by itself."""
    return request.group or request.id


def is_clearly_larger(size: int, other: int) -> bool:
    """Whether `size` is at least twice `other`. The margin stops two sides yielding by turns."""
    return size >= 2 * other


@dataclass(eq=False, slots=True)
class _Group(Generic[M]):
    """The waiting members of one group."""

    turn: tuple[bool, int]  # `is_new` and the clock: at its first arrival, then its latest start
    waiting: list[M] = field(default_factory=list)  # sorted by `QueueOrder`
    key: tuple[int, int, tuple[bool, int]] | None = None  # its place in `_Tenant.order`


@dataclass(eq=False, slots=True)
class _Tenant(Generic[M]):
    """The groups of one tenant that have a waiting member."""

    turn: int  # the clock at its first arrival, and then at its latest start
    groups: dict[str, _Group[M]] = field(default_factory=dict)
    order: list[_Group[M]] = field(default_factory=list)  # by priority, running members and turn


class FairQueue(Generic[M]):
    """Tracks which members wait and which run, and says whose turn it is. Not thread-safe.

    Within a priority the turn goes to the tenant with the fewest running, and there to the group
    with the fewest running. Equals take turns.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, _Tenant[M]] = {}
        # Dicts serve as ordered sets. An empty entry is deleted.
        self._running: dict[str, dict[M, None]] = {}  # by tenant
        self._running_groups: dict[str, dict[str, dict[M, None]]] = {}  # by tenant and group

    def __bool__(self) -> bool:
        """Whether any member waits."""
        return bool(self._waiting)

    def add(self, member: M) -> None:
        """Adds a waiting member."""
        if (tenant := self._waiting.get(member.tenant)) is None:
            tenant = self._waiting[member.tenant] = _Tenant(next(_clock))
        turn = member.order.is_new, member.order.arrival
        if (group := tenant.groups.get(member.group)) is None:
            group = tenant.groups[member.group] = _Group(turn)
        group.turn = min(group.turn, turn)
        bisect.insort(group.waiting, member, key=by_order)
        self._reorder(member)

    def withdraw(self, member: M) -> None:
        """Removes a waiting member."""
        remove_sorted(self._waiting[member.tenant].groups[member.group].waiting, member)
        self._reorder(member)

    def start(self, member: M) -> None:
        """Counts a waiting member as running."""
        self._running.setdefault(member.tenant, {})[member] = None
        groups = self._running_groups.setdefault(member.tenant, {})
        groups.setdefault(member.group, {})[member] = None
        tenant = self._waiting[member.tenant]
        tenant.turn = next(_clock)
        tenant.groups[member.group].turn = member.order.is_new, tenant.turn
        self.withdraw(member)

    def finish(self, member: M) -> None:
        """Removes a running member."""
        groups = self._running_groups[member.tenant]
        del self._running[member.tenant][member], groups[member.group][member]
        if not groups[member.group]:
            del groups[member.group]
        if not groups:
            del self._running[member.tenant], self._running_groups[member.tenant]
        self._reorder(member)

    def heads(self) -> Iterator[M]:
        """Yields each group's first waiting member, in turn. Stop iterating after any change."""
        return (entry[-1] for entry in heapq.merge(*map(self._heads_of, self._waiting)))

    def running_in_tenant(self, member: Member) -> Collection[M]:
        return self._running.get(member.tenant, ())

    def running_in_group(self, member: Member) -> Collection[M]:
        groups = self._running_groups.get(member.tenant)
        return groups.get(member.group, ()) if groups else ()

    def imbalance(self, member: M) -> Imbalance[M] | None:
        """Finds the tenant, or else the group of the member's tenant, that should yield to it.

        That is one with at least twice as many running as the member's own tenant or group, where
        the member itself counts as running. Returns None if there is none.
        """
        in_tenant, groups = self.running_in_tenant(member), self._running_groups.get(member.tenant)
        levels = [(in_tenant, self._running.values())]
        if groups and len(groups) < len(in_tenant):  # or every group has just one
            levels.append((self.running_in_group(member), groups.values()))
        for own, shares in levels:
            wanted = len(own) if member in own else len(own) + 1
            larger = [share for share in shares if is_clearly_larger(len(share), wanted)]
            for share in sorted(larger, key=len, reverse=True):
                others = [other for other in share if other.order.priority >= member.order.priority]
                if is_clearly_larger(len(others), wanted):
                    return Imbalance(own, others)
        return None

    def _heads_of(self, name: str) -> Iterator[tuple[int, int, int, M]]:
        """Yields the first member of each of a tenant's groups, after the keys that order it."""
        tenant = self._waiting[name]
        for share, group in enumerate(tenant.order, len(self._running.get(name, ()))):
            head = group.waiting[0]
            yield head.order.priority, share, tenant.turn, head

    def _reorder(self, member: M) -> None:
        """Moves a member's group to its new place, or drops it once nothing in it waits."""
        tenant = self._waiting.get(member.tenant)
        if tenant is None or (group := tenant.groups.get(member.group)) is None:
            return
        if group.key:
            del tenant.order[bisect.bisect_left(tenant.order, group.key, key=_by_key)]
        if group.waiting:
            running = len(self.running_in_group(member))
            group.key = group.waiting[0].order.priority, running, group.turn
            bisect.insort(tenant.order, group, key=_by_key)
            return
        del tenant.groups[member.group]
        if not tenant.groups:
            del self._waiting[member.tenant]


def remove_sorted(members: list[M], member: M) -> None:
    """Removes a member from a list that is sorted by `QueueOrder`."""
    del members[bisect.bisect_left(members, member.order, key=by_order)]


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
