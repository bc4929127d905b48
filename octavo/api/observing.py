"""The routes that show the server at work: events and metrics."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import JSONResponse, Response

from octavo.api import status
from octavo.api.access import identify
from octavo.api.account import Accounts
from octavo.api.asgi import EventStream, ScopedResponse
from octavo.api.catalog import Catalog
from octavo.api.guards import CALLER
from octavo.keys import KeyStore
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
            self.accounts.log_to(settings.request_log)


def add(app: FastAPI, catalog: Catalog, observatory: Observatory, keys: KeyStore) -> None:
    accounts, hub = observatory.accounts, observatory.hub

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
            accounts.books.totals(), status.look(catalog.everything), hub.replicas.deployments()
        )
        generators = {o.model.name: found[o.model.name].generators for o in catalog.offers}
        reading = Reading(totals, list(catalog.named), generators, deployments, status.worst(found))
        wanted = request.query_params.get("format") or request.headers.get("accept", "")
        if wanted == "json" or "application/json" in wanted:
            return JSONResponse(reading.as_json(), headers={"Vary": "Accept"})
        return Response(reading.as_text(), 200, {"Vary": "Accept"}, CONTENT_TYPE_PLAIN_0_0_4)
