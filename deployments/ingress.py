"""HTTP in and out, for every model."""

import asyncio
import contextvars
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError
from starlette.types import ASGIApp

from deployments.back_pressure import BackPressure
from deployments.handles import EmbedderHandles, Handles
from deployments.logs import join_serves_log
from deployments.pool import PoolLink
from octavo import machine
from octavo.api.app import create_app
from octavo.api.catalog import Catalog, EmbeddingOffer, Offer
from octavo.api.embeddings import EmbeddingPipeline
from octavo.api.pipeline import Pipeline
from octavo.keys import read_keys
from octavo.models.embedding_config import EmbeddingConfig
from octavo.served import ServedModel
from octavo.settings import Settings


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        models: list[tuple[ServedModel, Settings, list[PoolLink]]],
        tokenizer: Any,
        detokenizer: Any,
        embedder: tuple[EmbeddingConfig, Any] | None,
    ) -> None:
        join_serves_log()
        machine.prepare_threads()
        offers = []
        for model, own, pools in models:
            handles = Handles(model, len(models) == 1, tokenizer, detokenizer, pools)
            offers.append(Offer(model, own, Pipeline(handles, model, own), handles.health))
        embedding = None
        if embedder:
            config, embedders = embedder[0], EmbedderHandles(*embedder)
            pipeline = EmbeddingPipeline(embedders, config, settings)
            embedding = EmbeddingOffer(config, pipeline, embedders.health)
        self._catalog, keys = Catalog(offers, embedding), read_keys(settings.api_key_file)
        self._peers: Any = None
        self._app = create_app(self._catalog, settings, self._cancel_anywhere, keys)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return BackPressure(self._app)

    async def cancel(self, name: str) -> bool:
        return self._catalog.cancel(name)

    async def _cancel_anywhere(self, name: str) -> bool:
        async def ask_all() -> list[Any]:
            if self._peers is None:
                own = serve.get_replica_context()
                self._peers = serve.get_deployment_handle(own.deployment, own.app_name)
            answers = self._peers.broadcast("cancel", name)
            try:
                return list(await answers.results_async(timeout_s=5, return_exceptions=True))
            except (DeploymentUnavailableError, TimeoutError):
                return []

        here = self._catalog.cancel(name)  # no broadcast reaches a replica that is draining
        return True in await asyncio.create_task(ask_all(), context=contextvars.Context()) or here
