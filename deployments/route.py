"""The application behind `octavo route`."""

from ray import serve
from starlette.types import ASGIApp

from deployments.app import stage
from deployments.back_pressure import BackPressure
from octavo.api.relay import Relay, Workers


class Router:
    async def __init__(self, workers: Workers) -> None:  # type: ignore[misc]
        self._relay = Relay(workers)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return BackPressure(self._relay.app)


def assemble(workers: Workers) -> serve.Application:
    router = stage(serve.ingress()(Router), workers.timeout_seconds, attempts=1)
    application: serve.Application = router.bind(workers)
    return application
