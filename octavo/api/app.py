"""Puts the routes together, behind their guards."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

import octavo
from octavo.api.errors import HttpError
from octavo.api.middleware.auth import CheckAccess
from octavo.api.middleware.body_limit import ReadBody, error_response
from octavo.api.middleware.drain import Drain
from octavo.api.middleware.request_logging import LogRequests
from octavo.api.routes import inference, observability, status
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.errors import InternalError, RequestError
from octavo.frontend.model_registry import ModelRegistry


def create_app(
    registry: ModelRegistry,
    observatory: observability.Observability,
    settings: Settings,
    cancel_anywhere: Callable[[str, str | None], Awaitable[bool]],
    keys: KeyStore,
    drain: Drain,
) -> FastAPI:
    # The documentation pages would load their scripts from another host.
    app = FastAPI(title="octavo", version=octavo.__version__, docs_url=None, redoc_url=None)
    inference.add(app, registry, cancel_anywhere)
    status.add(app, registry, drain)
    observability.add(app, registry, observatory, keys)

    app.add_middleware(ReadBody)
    app.add_middleware(drain.middleware)
    open_paths = {"/health", "/metrics"} if settings.public_metrics else {"/health"}
    app.add_middleware(CheckAccess, keys=keys, settings=settings, open_paths=open_paths)
    app.add_middleware(
        LogRequests, stat_logger=observatory.stat_logger, counted=inference.MODEL_PATHS
    )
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
        response = error_response(request.scope, HttpError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def broke(request: Request, error: Exception) -> Response:
        failure = InternalError("The server failed; its log has the cause.")
        return error_response(request.scope, failure)

    return app
