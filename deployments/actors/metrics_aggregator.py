"""The metrics' ledger, in an actor on the head that outlives every replica and every redeploy."""

import asyncio
import time
from typing import Any

import ray

from octavo.observability.metrics_aggregator import (
    HEARTBEAT_SECONDS,
    MetricsAggregator,
    MetricsUpdate,
    Totals,
)

_PATIENCE_SECONDS = 5
_ALONE_SECONDS = 10 * HEARTBEAT_SECONDS  # after which its application must be gone


@ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
class LedgerActor:
    def __init__(self) -> None:
        self._ledger = MetricsAggregator()

    async def post(self, sheet: MetricsUpdate) -> Totals:
        return self._ledger.post(sheet)

    async def expire(self) -> None:
        while (left := self._ledger.heard_at + _ALONE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        ray.actor.exit_actor()


class SharedLedger:
    """The first ingress with something to count starts it, so it adds nothing to a start."""

    def __init__(self, application: str) -> None:
        self._name = f"ledger-1-{application}"  # with the version of its messages
        self._actor: Any = None

    async def __call__(self, sheet: MetricsUpdate) -> Totals:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                self._actor = self._actor or await asyncio.to_thread(self._find)
                totals: Totals = await self._actor.post.remote(sheet)
        except ray.exceptions.RayError:
            self._actor = None
            raise
        return totals

    def _find(self) -> Any:
        options = {"name": self._name, "namespace": "octavo", "lifetime": "detached"}
        actor = LedgerActor.options(get_if_exists=True, **options).remote()  # type: ignore[attr-defined]
        actor.expire.remote()
        return actor
