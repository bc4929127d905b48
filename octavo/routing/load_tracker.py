"""How many requests each replica of a pool has, as one caller can best tell.

A caller knows its own requests exactly. It learns of other callers' from each replica's load
report, which Serve passes on every few seconds.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from octavo.engine.types import Output


def load_report(requests_by_caller: Mapping[str, int]) -> dict[str, Any]:
    """Makes a replica's load report. Every caller gets it, so it names only the largest one."""
    caller = max(requests_by_caller, key=requests_by_caller.__getitem__, default="")
    total = sum(requests_by_caller.values())
    return {"requests": total, "caller": caller, "caller_requests": requests_by_caller.get(caller)}


class LoadTracker:
    """Records the replica of each request that one caller has sent and not yet seen end."""

    def __init__(self, caller: str) -> None:
        self.replica_of: dict[str, str] = {}  # by request id
        self._caller = caller
        self._counts: collections.Counter[str] = collections.Counter()  # by replica

    def add(self, ids: Iterable[str], replica: str) -> None:
        for request_id in ids:
            if request_id not in self.replica_of:
                self.replica_of[request_id] = replica
                self._counts[replica] += 1

    def remove(self, ids: Iterable[str]) -> None:
        for request_id in ids:
            if replica := self.replica_of.pop(request_id, None):
                self._counts[replica] -= 1
                if not self._counts[replica]:
                    del self._counts[replica]

    def update(self, outputs: Iterable[Output], replica: str) -> None:
        """Forgets the requests that have ended. One that goes on after its abort counts again."""
        for output in outputs:
            if output.finish_reason:
                self.remove([output.id])
            elif output.id not in self.replica_of:
                self.add([output.id], replica)

    def load(self, replica: str, report: Mapping[str, Any]) -> int:
        """Returns this caller's requests there now, plus the others' as of the replica's report."""
        own = self._counts[replica]
        reported_own = report["caller_requests"] if report.get("caller") == self._caller else own
        return own + max(0, int(report.get("requests", 0) - reported_own))
