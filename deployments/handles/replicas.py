"""Reaches all replicas of the application, for the event hub and for aborts."""

import asyncio
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.handles.health import application_status, describe
from deployments.replica_pool import ReplicaPool
from octavo.observability.event_log import EventQuery, EventReport, Json
from octavo.tasks import SingleFlight

_STATUS_SECONDS, _TIMEOUT_SECONDS = 2, 2


class ServeReplicas:
    """Implements the event hub's `Replicas` protocol on Ray Serve."""

    def __init__(
        self, pools: list[tuple[str, ReplicaPool]], others: dict[str, tuple[str, str]]
    ) -> None:
        """Each pool comes with its model's name. `others` has a deployment's kind and model."""
        self._own, self._pools = serve.get_replica_context(), pools
        self.name: str = self._own.replica_id.unique_id
        self._kinds: dict[str, tuple[str, str | None]] = {
            name: (name.lower(), None) for name in ("Ingress", "Tokenizer", "Detokenizer")
        }
        self._kinds |= {pool.name: (pool.role, model) for model, pool in pools}
        self._kinds |= others
        self._known: list[Json] = []
        self._deleted = False
        self._status = SingleFlight(self._find_deployments, _STATUS_SECONDS)
        self._peers: Any = None

    async def deployments(self) -> list[Json]:
        return await self._status()

    async def generators(self, query: EventQuery) -> dict[str, EventReport | None]:
        up = {each["name"] for each in await self._status() if each["replicas"].get("RUNNING")}
        # Serve makes a pool's router, which knows its replicas, at the first call.
        unseen = (p for _, p in self._pools if p.name in up and not p.replicas.has_router)
        await asyncio.gather(*map(describe, unseen))
        calls = (pool.call_each(_TIMEOUT_SECONDS, "observe", query) for _, pool in self._pools)
        reports: dict[str, EventReport | None] = {}
        for (model, pool), answers in zip(self._pools, await asyncio.gather(*calls), strict=True):
            labels = {"deployment": pool.name, "model": model}
            for replica, answer in answers:
                # One that fails to answer is busy or dying, and the next round will tell which.
                answered = isinstance(answer, EventReport)
                reports[replica] = answer.labelled(labels) if answered else None
        return reports

    async def other_ingresses(self, query: EventQuery) -> list[EventReport] | None:
        ingresses = (each for each in await self._status() if each["kind"] == "ingress")
        states: Json = next((each["replicas"] for each in ingresses), {})
        if self._deleted:
            return None
        if sum(states.values()) < 2 and "STOPPING" not in states:
            return []
        if (answers := await self.broadcast(_TIMEOUT_SECONDS, "observe", query)) is None:
            return []
        reports = {each.replica: each for each in answers if isinstance(each, EventReport)}
        # No broadcast reaches a replica that is draining.
        draining = not reports.pop(self.name, None) and "STOPPING" in states
        return None if draining else list(reports.values())

    async def broadcast(self, seconds: float, method: str, *arguments: object) -> list[Any] | None:
        """Calls a method of every running ingress, this one included.

        Returns their answers, each of which may be an exception, or None if they took too long.
        """
        if self._peers is None:
            self._peers = serve.get_deployment_handle(self._own.deployment, self._own.app_name)
        try:
            answers = self._peers.broadcast(method, *arguments)
            return list(await answers.results_async(timeout_s=seconds, return_exceptions=True))
        except DeploymentUnavailableError:
            return []
        except TimeoutError:
            return None

    async def _find_deployments(self) -> list[Json]:
        application = await application_status()
        self._deleted = not application or application.status == "DELETING"
        if application and application.deployments:  # it lists none while a new config is built
            found = application.deployments
            self._known = [
                {
                    "name": name,
                    "kind": kind,
                    "model": model,
                    "status": found[name].status.value,
                    "replicas": {_name(s): n for s, n in found[name].replica_states.items()},
                }
                for name, (kind, model) in self._kinds.items()
                if name in found
            ]
        return self._known


def _name(state: Any) -> str:
    """Returns the name of a replica's state, which Serve gives as an enum or as a string."""
    return str(getattr(state, "value", state))
