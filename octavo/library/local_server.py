"""Serves the HTTP API from this process, on a Unix socket that only this user can reach."""

import contextlib
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from octavo.api.app import ApiServer
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.frontend.model_registry import ChatEntry, Health, ModelRegistry, ReplicaCheck
from octavo.library.local_model import LocalModel
from octavo.observability.event_log import EventQuery, EventReport, Json
from octavo.observability.metrics_aggregator import MetricsAggregator, MetricsUpdate, Totals


class _OneReplica:
    """The health `Probe` and the event hub's `Replicas`, where there are no deployments."""

    name = "local"

    def __init__(self, local: LocalModel) -> None:
        self._replica = local.stages.replica

    async def check(self) -> Health:
        return Health("ok" if self._replica.loop.is_alive else "failed")

    async def generate(self) -> list[ReplicaCheck]:
        return [ReplicaCheck("generator", 0, self.name, await self._replica.unary_requests.probe())]

    async def deployments(self) -> list[Json]:
        return []

    async def generators(self, query: EventQuery) -> dict[str, EventReport | None]:
        return {self.name: self._replica.loop.observer.report(query)}

    async def other_ingresses(self, query: EventQuery) -> list[EventReport]:
        return []


@contextlib.contextmanager
def local_server(settings: Settings) -> Iterator[str]:
    """Loads a model, and yields the path of the socket at which it answers."""
    with (
        contextlib.closing(LocalModel(settings)) as local,
        tempfile.TemporaryDirectory(prefix="octavo-") as folder,
        socket.create_server(path := str(Path(folder, "api")), family=socket.AF_UNIX) as listener,
    ):
        server = local.run(_make_server(local))
        serving = local.submit(server.serve([listener]))
        try:
            yield path
        finally:
            server.should_exit = True
            serving.result()


async def _make_server(local: LocalModel) -> uvicorn.Server:
    replica, aggregator = _OneReplica(local), MetricsAggregator()
    entry = ChatEntry(local.model, local.settings, local.pipeline, replica, local.updates)
    registry = ModelRegistry([entry])

    async def post(update: MetricsUpdate) -> Totals:
        return aggregator.post(update)

    async def cancel(name: str, tenant: str | None) -> bool:
        return registry.cancel(name, tenant)

    api = ApiServer(local.settings, KeyStore(environ={}), registry, replica, post, cancel)
    config = uvicorn.Config(
        api.app,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=5,
        backlog=4096,
    )
    return uvicorn.Server(config)
