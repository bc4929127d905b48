"""All replicas of the application, as a hub of events asks them."""

import asyncio
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.handles.health import Shared, describe
from deployments.replica_pool import ROUTERS, Pool
from octavo.observability.event_log import EventQuery, EventReport, Json

_STATUS_SECONDS, _PATIENCE_SECONDS = 2, 2


class Replicas:
    def __init__(self, pools: list[tuple[str, Pool]], embedding: str | None) -> None:
        """Each pool comes with its model's name."""
        self._own, self._pools = serve.get_replica_context(), pools
        self.name: str = self._own.replica_id.unique_id
        self._kinds: dict[str, tuple[str, str | None]] = {
            name: (name.lower(), None) for name in ("Ingress", "Tokenizer", "Detokenizer")
        }
        self._kinds |= {pool.name: (pool.role, model) for model, pool in pools}
        if embedding:
            self._kinds["Embedder"] = "embedder", embedding
        self._known: list[Json] = []
        self._deleted = False
        self._status = Shared(self._find, _STATUS_SECONDS)
        self._peers: Any = None

    async def deployments(self) -> list[Json]:
        return await self._status()

    async def generators(self, ask: EventQuery) -> dict[str, EventReport | None]:
        async def one(model: str, pool: Pool, replica: str) -> EventReport | None:
            try:
                report: EventReport = await pool.ask(replica, _PATIENCE_SECONDS, "observe", ask)
            except Exception:  # it is busy or dying, and the next round will tell which
                return None
            names = {"deployment": pool.name, "model": model}
            return report._replace(state=report.state and report.state | names)

        up = {each["name"] for each in await self._status() if each["replicas"].get("RUNNING")}
        # Serve makes a pool's router, which knows its replicas, at the first call.
        await asyncio.gather(
            *(describe(p) for _, p in self._pools if p.name in up - ROUTERS.keys())
        )
        running = [(model, pool, name) for model, pool in self._pools for name in pool.running()]
        reports = await asyncio.gather(*(one(*each) for each in running))
        return {name: report for (_, _, name), report in zip(running, reports, strict=True)}

    async def other_ingresses(self, ask: EventQuery) -> list[EventReport] | None:
        ingresses = (each for each in await self._status() if each["kind"] == "ingress")
        states: Json = next((each["replicas"] for each in ingresses), {})
        if self._deleted:
            return None
        if sum(states.values()) < 2 and "STOPPING" not in states:
            return []
        if (answers := await self.broadcast(_PATIENCE_SECONDS, "observe", ask)) is None:
            return []
        reports = {each.replica: each for each in answers if isinstance(each, EventReport)}
        # No broadcast reaches a replica that is draining.
        draining = not reports.pop(self.name, None) and "STOPPING" in states
        return None if draining else list(reports.values())

    async def broadcast(self, seconds: float, method: str, *arguments: object) -> list[Any] | None:
        """To the ingresses. An answer may be an exception. None if they took too long."""
        if self._peers is None:
            self._peers = serve.get_deployment_handle(self._own.deployment, self._own.app_name)
        try:
            answers = self._peers.broadcast(method, *arguments)
            return list(await answers.results_async(timeout_s=seconds, return_exceptions=True))
        except DeploymentUnavailableError:
            return []
        except TimeoutError:
            return None

    async def _find(self) -> list[Json]:
        application = (await asyncio.to_thread(serve.status)).applications.get(self._own.app_name)
        self._deleted = not application or application.status == "DELETING"
        if application and application.deployments:  # it lists none while a new config is built
            found: Any = application.deployments
            self._known = [
                {
                    "name": name,
                    "kind": kind,
                    "model": model,
                    "status": found[name].status.value,
                    "replicas": {str(_plain(s)): n for s, n in found[name].replica_states.items()},
                }
                for name, (kind, model) in self._kinds.items()
                if name in found
            ]
        return self._known


def _plain(state: Any) -> object:
    return getattr(state, "value", state)
