"""Whether the graph can answer for a model, found without waking one that is scaled to zero."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.ray_compat import answers_within
from deployments.replica_pool import Pool
from octavo.engine.types import EngineStats, RuntimeInfo
from octavo.frontend.model_registry import Health, ReplicaCheck
from octavo.tasks import detach

T = TypeVar("T")
_TIMEOUT_SECONDS = 5
_STATUS_SECONDS = 2  # for the controller, without which requests still run
_REMOVED = "REMOVED"


class Shared(Generic[T]):
    """However many ask, one look is under way at a time."""

    def __init__(
        self, look: Callable[[], Coroutine[None, None, T]], fresh_seconds: float = 0.5
    ) -> None:
        self._look, self._fresh_seconds, self._looked_at = look, fresh_seconds, 0.0
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        stale = time.monotonic() - self._looked_at > self._fresh_seconds
        if self._task is None or (self._task.done() and stale):
            self._looked_at = time.monotonic()
            self._task = detach(self._look())
        return await asyncio.shield(self._task)


class HealthProbe:
    def __init__(self, stages: dict[str, Any], pools: list[Pool]) -> None:
        """`stages` has the handle of each deployment, other than a pool, that the model needs."""
        self._stages = stages
        self._needed = ["Ingress", *stages, *(pool.name for pool in pools)]
        self._application, self._pools = serve.get_replica_context().app_name, pools
        self._runtime: RuntimeInfo | None = None
        self._status = Shared(self._find_absent)
        self._last_absent: dict[str, str] = {}
        self._health, self._checks = Shared(self._find), Shared(self._check)

    async def look(self) -> Health:
        return await self._health()

    async def generate(self) -> list[ReplicaCheck]:
        return await self._checks()

    async def failed(self, stage: str) -> bool:
        name = self._pools[-1].name if stage == "generator" else stage.title()
        return (await self._absent()).get(name) in ("DEPLOY_FAILED", _REMOVED)

    async def _absent(self) -> dict[str, str]:
        with contextlib.suppress(TimeoutError):
            self._last_absent = await asyncio.wait_for(self._status(), _STATUS_SECONDS)
        return self._last_absent

    async def _find_absent(self) -> dict[str, str]:
        """The status of each deployment that the model needs, and that has no running replica."""
        application = (await asyncio.to_thread(serve.status)).applications.get(self._application)
        if not (application and application.deployments):
            return {}  # a new config is being built, or could not be; the old replicas serve on
        deployments: Any = application.deployments
        return {
            name: deployments[name].status.value if name in deployments else _REMOVED
            for name in self._needed
            if name not in deployments or not deployments[name].replica_states.get("RUNNING")
        }

    async def _find(self) -> Health:
        absent = await self._absent()
        if "DEPLOY_FAILED" in absent.values():
            return Health("failed", self._runtime)
        if set(absent.values()) - {"HEALTHY", "DOWNSCALING"}:
            return Health("loading", self._runtime)
        awake = (pool for pool in self._pools if pool.name not in absent)
        pings = (_ask_all(h, "ping") for name, h in self._stages.items() if name not in absent)
        reports, answers = await asyncio.gather(
            asyncio.gather(*map(describe, awake)), asyncio.gather(*pings)
        )
        if not (all(reports) and all(answers)):
            return Health("loading", self._runtime)
        generators = tuple(report for pool in reports for report in pool)
        self._runtime = generators[-1][0] if generators else self._runtime
        return Health("ok", self._runtime, generators)

    async def _check(self) -> list[ReplicaCheck]:
        faults = await asyncio.gather(*(pool.probe() for pool in self._pools))
        return [
            ReplicaCheck(pool.role, index, replica, fault)
            for pool, found in zip(self._pools, faults, strict=True)
            for index, (replica, fault) in enumerate(found.items())
        ]


async def describe(pool: Pool) -> list[tuple[RuntimeInfo, EngineStats]]:
    return await _ask_all(pool.handle, "describe")


async def _ask_all(handle: Any, method: str) -> list[Any]:
    """The answers of those replicas that are not frozen."""
    try:
        return await answers_within(handle.broadcast(method), _TIMEOUT_SECONDS)
    except DeploymentUnavailableError:
        return []
