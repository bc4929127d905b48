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
from octavo.api.routes.admin import add_admin_routes
from octavo.api.routes.inference import MODEL_PATHS, CancelAnywhere, add_inference_routes
from octavo.api.routes.observability import add_observability_routes
from octavo.api.routes.status import add_status_routes
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings
from octavo.errors import InternalError, RequestError
from octavo.frontend.model_registry import ModelRegistry
from octavo.frontend.request_stats import StatLogger
from octavo.observability.event_hub import EventHub, Replicas
from octavo.observability.event_log import EventLog
from octavo.observability.metrics_aggregator import PostUpdate
from octavo.observability.recorder import Recorder


class ApiServer:
    """One ingress's ASGI `app`, with its model `registry`, its `drain` and its `stat_logger`.

    The `Ingress` deployment gives it models whose stages are Ray handles. The tests give it stages
    that run in their own process. Make it on the event loop that will run it.

    `post_metrics` sends this ingress's counts to the aggregator. `cancel_anywhere` aborts a request
    by its id and tenant, at whichever ingress has it.
    """

    def __init__(
        self,
        settings: Settings,
        keys: KeyStore,
        registry: ModelRegistry,
        replicas: Replicas,
        post_metrics: PostUpdate,
        cancel_anywhere: CancelAnywhere,
    ) -> None:
        self.registry, self.drain = registry, Drain(registry.fail_all)
        self.stat_logger = StatLogger(EventLog(replicas.name), post_metrics, settings)
        hub = EventHub(replicas, self.stat_logger.event_log, settings.events_show_text)
        self._recorder = settings.record and Recorder(settings.record, hub)

        # The documentation pages would load their scripts from another host.
        app = FastAPI(title="octavo", version=octavo.__version__, docs_url=None, redoc_url=None)
        self.app = app
        add_inference_routes(app, registry, cancel_anywhere)
        add_admin_routes(app, registry)
        add_status_routes(app, registry, self.drain)
        add_observability_routes(app, registry, self.stat_logger, hub, keys)
        app.exception_handler(RequestError)(_on_request_error)
        app.exception_handler(HTTPException)(_on_routing_error)
        app.exception_handler(Exception)(_on_unexpected_error)

        # A request meets these in reverse order: the last one added runs first.
        app.add_middleware(BodyLimitMiddleware)
        app.add_middleware(self.drain.middleware)
        open_paths = {"/health", "/metrics"} if settings.public_metrics else {"/health"}
        app.add_middleware(AuthenticationMiddleware, keys, settings, open_paths)
        app.add_middleware(RequestLoggingMiddleware, self.stat_logger, counted=MODEL_PATHS)
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )


async def _on_request_error(request: Request, error: RequestError) -> Response:
    return error_response(request.scope, error)


async def _on_routing_error(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = error_response(request.scope, HttpError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response


async def _on_unexpected_error(request: Request, error: Exception) -> Response:
    return error_response(request.scope, InternalError("The server failed; its log has the cause."))
