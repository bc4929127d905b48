"""A queue that is fair between tenants, and between the groups of each tenant.

A tenant is an API key. A group is the prompts and choices of one HTTP request.
"""

import bisect
import heapq
import itertools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from octavo.engine.types import Request

_clock = itertools.count()
_KEY = operator.attrgetter("key")
by_rank = operator.attrgetter("rank")


class Rank(NamedTuple):
    """A request's place in line before fairness is considered. Lower goes first."""

    priority: int
    is_new: bool  # an answer that began on a lost replica goes before those that have not begun
    arrival: int

    @classmethod
    def of(cls, request: Request) -> "Rank":
        return cls(request.priority, not request.output_tokens, next(_clock))


class Member(Protocol):
    tenant: str
    group: str
    rank: Rank


M = TypeVar("M", bound=Member)


def group_of(request: Request) -> str:
    return request.group or request.id


def is_clearly_larger(size: int, other: int) -> bool:
    """Whether one share should give way to another. The margin keeps them from trading places."""
    return size >= 2 * other


@dataclass(eq=False, slots=True)
class _Group(Generic[M]):
    turn: tuple[bool, int]  # that of its first arrival, and then of its latest start
    waiting: list[M] = field(default_factory=list)  # in order of rank
    key: tuple[int, int, tuple[bool, int]] | None = None  # its place in `_Tenant.order`


@dataclass(eq=False, slots=True)
class _Tenant(Generic[M]):
    turn: int
    groups: dict[str, _Group[M]] = field(default_factory=dict)
    order: list[_Group[M]] = field(default_factory=list)


class FairQueue(Generic[M]):
    """Knows which members wait and which run, and says whose turn it is. Not thread-safe.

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
        if (tenant := self._waiting.get(member.tenant)) is None:
            tenant = self._waiting[member.tenant] = _Tenant(next(_clock))
        turn = member.rank.is_new, member.rank.arrival
        if (group := tenant.groups.get(member.group)) is None:
            group = tenant.groups[member.group] = _Group(turn)
        group.turn = min(group.turn, turn)
        bisect.insort(group.waiting, member, key=by_rank)
        self._reorder(member)

    def withdraw(self, member: M) -> None:
        """Removes a waiting member."""
        remove_by_rank(self._waiting[member.tenant].groups[member.group].waiting, member)
        self._reorder(member)

    def start(self, member: M) -> None:
        """Counts a waiting member as running."""
        self._running.setdefault(member.tenant, {})[member] = None
        groups = self._running_groups.setdefault(member.tenant, {})
        groups.setdefault(member.group, {})[member] = None
        tenant = self._waiting[member.tenant]
        tenant.turn = next(_clock)
        tenant.groups[member.group].turn = member.rank.is_new, tenant.turn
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
        """The first waiting member of each group, in turn. Any change ends its validity."""
        return (entry[-1] for entry in heapq.merge(*map(self._heads_of, self._waiting)))

    def running_in_tenant(self, member: Member) -> Collection[M]:
        return self._running.get(member.tenant, ())

    def running_in_group(self, member: Member) -> Collection[M]:
        groups = self._running_groups.get(member.tenant)
        return groups.get(member.group, ()) if groups else ()

    def imbalance(self, member: M) -> tuple[Collection[M], list[M]] | None:
        """Finds the tenant, or else the group of the member's tenant, that should give way to it.

        Returns what runs on the member's own side, and what runs on the other at no better
        priority. None means that nobody has clearly more than the member's side would with it.
        """
        in_tenant, groups = self.running_in_tenant(member), self._running_groups.get(member.tenant)
        levels = [(in_tenant, self._running.values())]
        if groups and len(groups) < len(in_tenant):  # or every group has just one
            levels.append((self.running_in_group(member), groups.values()))
        for own, shares in levels:
            wanted = len(own) + (member not in own)
            larger = [share for share in shares if is_clearly_larger(len(share), wanted)]
            for share in sorted(larger, key=len, reverse=True):
                others = [other for other in share if other.rank.priority >= member.rank.priority]
                if is_clearly_larger(len(others), wanted):
                    return own, others
        return None

    def _heads_of(self, name: str) -> Iterator[tuple[int, int, int, M]]:
        tenant = self._waiting[name]
        for share, group in enumerate(tenant.order, len(self._running.get(name, ()))):
            head = group.waiting[0]
            yield head.rank.priority, share, tenant.turn, head

    def _reorder(self, member: M) -> None:
        """Moves a member's group to its new place, or drops it once nothing in it waits."""
        tenant = self._waiting.get(member.tenant)
        if tenant is None or (group := tenant.groups.get(member.group)) is None:
            return
        if group.key:
            del tenant.order[bisect.bisect_left(tenant.order, group.key, key=_KEY)]
        if group.waiting:
            running = len(self.running_in_group(member))
            group.key = group.waiting[0].rank.priority, running, group.turn
            bisect.insort(tenant.order, group, key=_KEY)
            return
        del tenant.groups[member.group]
        if not tenant.groups:
            del self._waiting[member.tenant]


def remove_by_rank(members: list[M], member: M) -> None:
    """Removes a member from a list that is in order of rank."""
    del members[bisect.bisect_left(members, member.rank, key=by_rank)]
