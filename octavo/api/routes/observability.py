"""The routes that show the server at work: events and metrics."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import JSONResponse, Response

from octavo.api.middleware.auth import identify
from octavo.api.middleware.body_limit import CALLER
from octavo.api.routes import status
from octavo.api.streaming import EventStream, ScopedResponse
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.frontend.model_registry import ModelRegistry
from octavo.frontend.request_stats import StatLogger
from octavo.observability.event_hub import EventHub, Replicas
from octavo.observability.event_log import EventLog
from octavo.observability.metrics import Reading
from octavo.observability.metrics_aggregator import MetricsUpdate, Totals
from octavo.observability.recorder import Recorder

_KEEP_ALIVE_SECONDS = 15


class Observability:
    """An ingress's share of it all. Made on the event loop that it is to run on."""

    def __init__(
        self,
        replicas: Replicas,
        post: Callable[[MetricsUpdate], Awaitable[Totals]],
        settings: Settings,
    ) -> None:
        journal, shows_text = EventLog(replicas.name), settings.events_show_text
        self.stat_logger = StatLogger(journal, post, shows_text)
        self.hub = EventHub(replicas, journal, shows_text)
        self._recorder = settings.record and Recorder(settings.record, self.hub)
        if settings.request_log:
            self.stat_logger.log_to(settings.request_log)


def add(app: FastAPI, registry: ModelRegistry, observatory: Observability, keys: KeyStore) -> None:
    stat_logger, hub = observatory.stat_logger, observatory.hub

    @app.get("/engine/snapshot")
    async def snapshot(request: Request) -> Response:
        return JSONResponse(await hub.snapshot(request.scope[CALLER].only_tenant))

    @app.get("/engine/events", response_class=Response)
    async def events(request: Request) -> Response:
        caller = request.scope[CALLER]

        async def texts(rounds: AsyncIterator[list[str]]) -> AsyncIterator[str]:
            async for lines in rounds:
                if identify(keys, request.headers) != caller:  # the key files have changed
                    return
                yield "".join(f"data: {line}\n\n" for line in lines)

        @contextlib.asynccontextmanager
        async def respond() -> AsyncIterator[Response]:
            async with contextlib.aclosing(hub.watch(tenant=caller.only_tenant)) as rounds:
                yield EventStream(texts(rounds), _KEEP_ALIVE_SECONDS, "keepalive")

        return ScopedResponse(respond)

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        totals, found, deployments = await asyncio.gather(
            stat_logger.reporter.totals(),
            status.look(registry.everything),
            hub.replicas.deployments(),
        )
        generators = {o.model.name: found[o.model.name].generators for o in registry.chat_models}
        reading = Reading(
            totals, list(registry.named), generators, deployments, status.worst(found)
        )
        wanted = request.query_params.get("format") or request.headers.get("accept", "")
        if wanted == "json" or "application/json" in wanted:
            return JSONResponse(reading.as_json(), headers={"Vary": "Accept"})
        return Response(reading.as_text(), 200, {"Vary": "Accept"}, CONTENT_TYPE_PLAIN_0_0_4)
