"""Puts the routes together, behind their guards."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

import octavo
from octavo.api import observing, routes, status
from octavo.api.access import CheckAccess
from octavo.api.accounting import Accounting
from octavo.api.catalog import Catalog
from octavo.api.drain import Drain
from octavo.api.guards import ReadBody, error_response
from octavo.errors import RequestError
from octavo.keys import KeyStore
from octavo.settings import Settings


def create_app(
    catalog: Catalog,
    observatory: observing.Observatory,
    settings: Settings,
    cancel_anywhere: Callable[[str, str | None], Awaitable[bool]],
    keys: KeyStore,
    drain: Drain,
) -> FastAPI:
    # The documentation pages would load their scripts from another host.
    app = FastAPI(title="octavo", version=octavo.__version__, docs_url=None, redoc_url=None)
    routes.add(app, catalog, cancel_anywhere)
    status.add(app, catalog, drain)
    observing.add(app, catalog, observatory, keys)

    app.add_middleware(ReadBody)
    app.add_middleware(drain.middleware)
    open_paths = {"/health", "/metrics"} if settings.public_metrics else {"/health"}
    app.add_middleware(CheckAccess, keys=keys, settings=settings, open_paths=open_paths)
    app.add_middleware(Accounting, accounts=observatory.accounts, counted=routes.MODEL_PATHS)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id"],
    )

    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(request.scope, error)

    @app.exception_handler(HTTPException)
    async def misrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = error_response(request.scope, RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def broke(request: Request, error: Exception) -> Response:
        failure = RequestError("The server failed; its log has the cause.", status=500)
        return error_response(request.scope, failure)

    return app
