"""The routes that show the server at work: /metrics, /engine/events and /engine/snapshot."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import JSONResponse, Response

from octavo.api.middleware.auth import identify_caller
from octavo.api.routes.status import gather_health, worst_status
from octavo.api.scope import CALLER
from octavo.api.streaming import EventStream, ScopedResponse
from octavo.config.api_keys import KeyStore
from octavo.frontend.model_registry import ModelRegistry
from octavo.frontend.request_stats import StatLogger
from octavo.observability.event_hub import EventHub
from octavo.observability.metrics import MetricsSnapshot

_KEEP_ALIVE_SECONDS = 15


def add_observability_routes(
    app: FastAPI, registry: ModelRegistry, stat_logger: StatLogger, hub: EventHub, keys: KeyStore
) -> None:
    @app.get("/engine/snapshot")
    async def snapshot(request: Request) -> Response:
        """Returns the present state of every engine, as far as the caller's key may see it."""
        return JSONResponse(await hub.snapshot(request.scope[CALLER].only_tenant))

    @app.get("/engine/events", response_class=Response)
    async def events(request: Request) -> Response:
        """Streams the engines' events, for as long as the caller's key is valid."""
        caller = request.scope[CALLER]

        async def texts(batches: AsyncIterator[list[str]]) -> AsyncIterator[str]:
            async for lines in batches:
                if identify_caller(keys, request.headers) != caller:  # the key files have changed
                    return
                yield "".join(f"data: {line}\n\n" for line in lines)

        @contextlib.asynccontextmanager
        async def respond() -> AsyncIterator[Response]:
            async with contextlib.aclosing(hub.watch(tenant=caller.only_tenant)) as batches:
                yield EventStream(texts(batches), lambda: ": keepalive\n\n", _KEEP_ALIVE_SECONDS)

        return ScopedResponse(respond)

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        """Returns the metrics in Prometheus's text format, or as JSON if that is asked for."""
        totals, found, deployments = await asyncio.gather(
            stat_logger.reporter.totals(),
            gather_health(registry.everything),
            hub.replicas.deployments(),
        )
        generators = {m.model.name: found[m.model.name].generators for m in registry.chat_models}
        reading = MetricsSnapshot(
            totals, list(registry.named), generators, deployments, worst_status(found)
        )
        wanted = request.query_params.get("format") or request.headers.get("accept", "")
        if wanted == "json" or "application/json" in wanted:
            return JSONResponse(reading.as_json(), headers={"Vary": "Accept"})
        return Response(reading.as_text(), 200, {"Vary": "Accept"}, CONTENT_TYPE_PLAIN_0_0_4)
