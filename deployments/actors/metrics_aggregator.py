"""Runs the metrics aggregator in an actor on the head, which outlives replicas and redeploys."""

import asyncio
import time
from typing import Any

import ray

from deployments.ray_compat import ON_HEAD_NODE
from octavo.observability.metrics_aggregator import (
    HEARTBEAT_SECONDS,
    MetricsAggregator,
    MetricsUpdate,
    Totals,
)

_TIMEOUT_SECONDS = 5
_IDLE_SECONDS = 10 * HEARTBEAT_SECONDS  # with no update for so long, the application is gone


@ray.remote(num_cpus=0, resources=ON_HEAD_NODE)
class MetricsAggregatorActor:
    """Holds one application's `MetricsAggregator`."""

    def __init__(self) -> None:
        self._aggregator = MetricsAggregator()

    async def post(self, update: MetricsUpdate) -> Totals:
        return self._aggregator.post(update)

    async def exit_when_idle(self) -> None:
        """Ends the actor once no ingress reports. It is detached, so nothing else would end it."""
        while (left := self._aggregator.updated_at + _IDLE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        ray.actor.exit_actor()


class MetricsAggregatorClient:
    """Posts an ingress's updates to the actor, and starts the actor if there is none.

    That happens at the first update, so it adds nothing to the server's start-up time.
    """

    def __init__(self, application: str) -> None:
        self._name = f"metrics-aggregator-2-{application}"  # 2 is the version of its messages
        self._actor: Any = None

    async def post(self, update: MetricsUpdate) -> Totals:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                self._actor = self._actor or await asyncio.to_thread(self._get_or_create)
                totals: Totals = await self._actor.post.remote(update)
        except ray.exceptions.RayError:
            self._actor = None
            raise
        return totals

    def _get_or_create(self) -> Any:
        options = {"name": self._name, "namespace": "octavo", "lifetime": "detached"}
        actor = MetricsAggregatorActor.options(get_if_exists=True, **options).remote()  # type: ignore[attr-defined]
        actor.exit_when_idle.remote()
        return actor
