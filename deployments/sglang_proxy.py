"""The application behind `octavo route`: a proxy in front of SGLang prefill and decode workers."""

from ray import serve
from starlette.types import ASGIApp

from deployments.app import deployment
from deployments.proxy.back_pressure import BackPressure
from deployments.ray_compat import set_up_replica
from octavo.api.sglang_proxy import SglangProxy, Workers
from octavo.config.api_keys import KeyStore
from octavo.config.settings import Settings


class Router:
    """The proxy's one deployment. The logic is in octavo/api/sglang_proxy.py."""

    async def __init__(self, workers: Workers, settings: Settings) -> None:  # type: ignore[misc]
        set_up_replica()
        self._proxy = SglangProxy(workers, settings, KeyStore(settings.api_key_file))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return BackPressure(self._proxy.app)

    async def drain(self, grace_seconds: float) -> int:
        return await self._proxy.drain(grace_seconds)


def assemble(workers: Workers, settings: Settings) -> serve.Application:
    router = deployment(serve.ingress()(Router), settings.request_timeout_s, attempts=1)
    application: serve.Application = router.bind(workers, settings)
    return application
