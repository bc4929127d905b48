"""The routes that show the server at work: events and metrics."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import JSONResponse, Response

from octavo.api import status
from octavo.api.account import Accounts, log_requests_to
from octavo.api.asgi import EventStream, ScopedResponse
from octavo.api.catalog import Catalog
from octavo.observe.hub import Hub, Replicas
from octavo.observe.journal import Journal
from octavo.observe.ledger import Sheet, Totals
from octavo.observe.metrics import Reading
from octavo.observe.recorder import Recorder
from octavo.settings import Settings

_KEEP_ALIVE_SECONDS = 15


class Observatory:
    """An ingress's share of it all. Made on the event loop that it is to run on."""

    def __init__(
        self, replicas: Replicas, post: Callable[[Sheet], Awaitable[Totals]], settings: Settings
    ) -> None:
        journal, shows_text = Journal(replicas.name), settings.events_show_text
        self.accounts = Accounts(journal, post, shows_text)
        self.hub = Hub(replicas, journal, shows_text)
        self._recorder = settings.record and Recorder(settings.record, self.hub)
        if settings.request_log:
            log_requests_to(settings.request_log)


def add(app: FastAPI, catalog: Catalog, observatory: Observatory) -> None:
    accounts, hub = observatory.accounts, observatory.hub

    @app.get("/engine/snapshot")
    async def snapshot() -> Response:
        return JSONResponse(await hub.snapshot())

    @app.get("/engine/events", response_class=Response)
    async def events() -> Response:
        @contextlib.asynccontextmanager
        async def respond() -> AsyncIterator[Response]:
            async with contextlib.aclosing(hub.watch()) as rounds:
                texts = ("".join(f"data: {line}\n\n" for line in each) async for each in rounds)
                yield EventStream(texts, _KEEP_ALIVE_SECONDS, "keepalive")

        return ScopedResponse(respond)

    @app.get("/metrics", response_class=Response)
    async def metrics(request: Request) -> Response:
        totals, found, deployments = await asyncio.gather(
            accounts.books.totals(), status.look(catalog.everything), hub.replicas.deployments()
        )
        generators = {o.model.name: found[o.model.name].generators for o in catalog.offers}
        reading = Reading(totals, list(catalog.named), generators, deployments, status.worst(found))
        wanted = request.query_params.get("format") or request.headers.get("accept", "")
        if wanted == "json" or "application/json" in wanted:
            return JSONResponse(reading.as_json(), headers={"Vary": "Accept"})
        return Response(reading.as_text(), 200, {"Vary": "Accept"}, CONTENT_TYPE_PLAIN_0_0_4)
