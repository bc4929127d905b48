"""Whether the graph can answer, found without waking a model that is scaled to zero."""

import asyncio
import contextvars
import time
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from octavo.api.status import Health
from octavo.engine.messages import Runtime

_FRESH_SECONDS = 0.5
_TIMEOUT_SECONDS = 5


class HealthProbe:
    """However many ask, one look is under way at a time."""

    def __init__(self, application: str, generator: Any) -> None:
        self._application, self._generator = application, generator
        self._look: asyncio.Task[Health] | None = None
        self._looked_at = 0.0
        self._runtime: Runtime | None = None

    async def __call__(self) -> Health:
        stale = time.monotonic() - self._looked_at > _FRESH_SECONDS
        if self._look is None or (self._look.done() and stale):
            self._looked_at = time.monotonic()
            self._look = asyncio.create_task(self._find(), context=contextvars.Context())
        return await asyncio.shield(self._look)

    async def _find(self) -> Health:
        status = await asyncio.to_thread(serve.status)
        deployments = status.applications[self._application].deployments
        absent = {
            name: deployment.status.value
            for name, deployment in deployments.items()
            if not deployment.replica_states.get("RUNNING")  # type: ignore[call-overload]
        }
        if "DEPLOY_FAILED" in absent.values():
            return Health("failed", self._runtime)
        if set(absent.values()) - {"HEALTHY", "DOWNSCALING"}:
            return Health("loading", self._runtime)
        if "Generator" in absent:
            return Health("ok", self._runtime)
        try:
            answers = await self._generator.broadcast("describe").results_async(
                timeout_s=_TIMEOUT_SECONDS, return_exceptions=True
            )
        except (DeploymentUnavailableError, TimeoutError):
            answers = []
        reports = [answer for answer in answers if not isinstance(answer, BaseException)]
        if not reports:
            return Health("loading", self._runtime)
        self._runtime = reports[0][0]
        return Health("ok", self._runtime, tuple(reports))
