"""Builds the FastAPI application: its routes, its middleware and its error handlers."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

import octavo
from octavo.api.errors import HttpError, error_response
from octavo.api.middleware.auth import AuthenticationMiddleware
from octavo.api.middleware.body_limit import BodyLimitMiddleware
from octavo.api.middleware.drain import Drain
from octavo.api.middleware.request_logging import RequestLoggingMiddleware
from octavo.api.routes.inference import MODEL_PATHS, CancelAnywhere, add_inference_routes
from octavo.api.routes.observability import Observability, add_observability_routes
from octavo.api.routes.status import add_status_routes
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.errors import InternalError, RequestError
from octavo.frontend.model_registry import ModelRegistry


def create_app(
    registry: ModelRegistry,
    observability: Observability,
    settings: Settings,
    cancel_anywhere: CancelAnywhere,
    keys: KeyStore,
    drain: Drain,
) -> FastAPI:
    """Builds an ingress's application."""
    # The documentation pages would load their scripts from another host.
    app = FastAPI(title="octavo", version=octavo.__version__, docs_url=None, redoc_url=None)
    add_inference_routes(app, registry, cancel_anywhere)
    add_status_routes(app, registry, drain)
    add_observability_routes(app, registry, observability, keys)

    # A request meets these in reverse order: the last one added runs first.
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(drain.middleware)
    open_paths = {"/health", "/metrics"} if settings.public_metrics else {"/health"}
    app.add_middleware(AuthenticationMiddleware, keys, settings, open_paths)
    app.add_middleware(RequestLoggingMiddleware, observability.stat_logger, counted=MODEL_PATHS)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id"],
    )

    @app.exception_handler(RequestError)
    async def on_request_error(request: Request, error: RequestError) -> Response:
        return error_response(request.scope, error)

    @app.exception_handler(HTTPException)
    async def on_routing_error(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = error_response(request.scope, HttpError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def on_unexpected_error(request: Request, error: Exception) -> Response:
        failure = InternalError("The server failed; its log has the cause.")
        return error_response(request.scope, failure)

    return app
