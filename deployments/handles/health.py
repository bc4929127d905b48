"""Health checks: whether a model can answer. They wake no deployment that is scaled to zero."""

import asyncio
import contextlib
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.ray_compat import answers_within
from deployments.replica_pool import ReplicaPool
from octavo.engine.types import EngineStats, RuntimeInfo
from octavo.errors import one_line
from octavo.frontend.model_registry import Health, ReplicaCheck
from octavo.tasks import SingleFlight

_TIMEOUT_SECONDS, _PROBE_SECONDS = 5, 20  # for a ping, and for a generator to make a token
_STATUS_SECONDS = 2  # how long to wait for Serve's controller; requests run without it
_CACHE_SECONDS = 0.5
_REMOVED = "REMOVED"


class HealthProbe:
    """Checks the deployments that one model needs. Callers at the same time share one check."""

    def __init__(self, stages: dict[str, Any], pools: list[ReplicaPool]) -> None:
        """`stages` has, by stage, the handle of each other deployment that the model needs."""
        self._names = {stage: handle.deployment_name for stage, handle in stages.items()}
        self._stages, self._pools = {self._names[s]: h for s, h in stages.items()}, pools
        self._needed = ["Ingress", *self._stages, *(pool.name for pool in pools)]
        self._runtime: RuntimeInfo | None = None
        self._status = SingleFlight(self._find_absent, _CACHE_SECONDS)
        self._last_absent: dict[str, str] = {}
        self._health = SingleFlight(self._find_health, _CACHE_SECONDS)
        self._checks = SingleFlight(self._check_replicas, _CACHE_SECONDS)

    async def check(self) -> Health:
        """Returns the model's health, from Serve's status and a ping to each deployment."""
        return await self._health()

    async def generate(self) -> list[ReplicaCheck]:
        """Has each running generator make a token, and returns the outcomes."""
        return await self._checks()

    async def failed(self, stage: str) -> bool:
        """Whether a stage has given up starting or was removed, so that calls to it would hang."""
        name = self._pools[-1].name if stage == "generator" else self._names[stage]
        return (await self._absent()).get(name) in ("DEPLOY_FAILED", _REMOVED)

    async def _absent(self) -> dict[str, str]:
        """Returns `_find_absent`'s answer, or its last one if Serve's controller is slow."""
        with contextlib.suppress(TimeoutError):
            self._last_absent = await asyncio.wait_for(self._status(), _STATUS_SECONDS)
        return self._last_absent

    async def _find_absent(self) -> dict[str, str]:
        """Returns the status of each needed deployment that has no running replica."""
        application = await application_status()
        if not (application and application.deployments):
            return {}  # a new config is being built, or could not be; the old replicas serve on
        deployments = application.deployments
        return {
            name: deployments[name].status.value if name in deployments else _REMOVED
            for name in self._needed
            if name not in deployments or not deployments[name].replica_states.get("RUNNING")
        }

    async def _find_health(self) -> Health:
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

    async def _check_replicas(self) -> list[ReplicaCheck]:
        calls = (pool.call_each(_PROBE_SECONDS, "probe") for pool in self._pools)
        return [
            ReplicaCheck(pool.role, index, replica, _as_text(fault))
            for pool, found in zip(self._pools, await asyncio.gather(*calls), strict=True)
            for index, (replica, fault) in enumerate(found)
        ]


def _as_text(fault: str | BaseException | None) -> str | None:
    return one_line(fault) if isinstance(fault, BaseException) else fault


async def application_status() -> Any:
    """Returns Serve's status of this replica's application, or None if it has been deleted."""
    name = serve.get_replica_context().app_name
    return (await asyncio.to_thread(serve.status)).applications.get(name)


async def describe(pool: ReplicaPool) -> list[tuple[RuntimeInfo, EngineStats]]:
    """Returns the runtime and the stats of each replica of a pool that answers."""
    return await _ask_all(pool.handle, "describe")


async def _ask_all(handle: Any, method: str) -> list[Any]:
    """Calls a method of every running replica, and returns the answers of those not frozen."""
    try:
        return await answers_within(handle.broadcast(method), _TIMEOUT_SECONDS)
    except DeploymentUnavailableError:
        return []
