"""HTTP in and out, for every model."""

import asyncio
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from deployments.actors.metrics_aggregator import SharedLedger
from deployments.back_pressure import BackPressure
from deployments.handles.replicas import Replicas
from deployments.handles.stages import EmbedderHandles, Handles
from deployments.key_policy import load_keys
from deployments.replica_pool import Pool, PoolLink
from deployments.replica_setup import set_up_replica
from octavo import machine
from octavo.api.app import create_app
from octavo.api.middleware.drain import Drain
from octavo.api.routes.observability import Observability
from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.frontend.embeddings import EmbeddingPipeline
from octavo.frontend.model_registry import ChatEntry, EmbeddingEntry, ModelRegistry
from octavo.frontend.pipeline import Pipeline
from octavo.models.pooling.config import EmbeddingConfig
from octavo.observability.event_log import EventQuery, EventReport
from octavo.tasks import detach


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        key_variables: list[str],
        models: list[tuple[ServedModel, Settings, list[PoolLink]]],
        tokenizer: Any,
        detokenizer: Any,
        embedder: tuple[EmbeddingConfig, Any] | None,
    ) -> None:
        set_up_replica()
        keys = await asyncio.to_thread(load_keys, settings, key_variables)
        machine.prepare_threads()
        chat_models = []
        watched: list[tuple[str, Pool]] = []
        for model, own, pools in models:
            handles = Handles(model, len(models) == 1, tokenizer, detokenizer, pools)
            chat_models.append(ChatEntry(model, own, Pipeline(handles, model, own), handles.health))
            watched += [(model.name, pool) for pool in handles.pools]
        embedding = None
        if embedder:
            config, embedders = embedder[0], EmbedderHandles(*embedder)
            pipeline = EmbeddingPipeline(embedders, config, settings)
            embedding = EmbeddingEntry(config, pipeline, embedders.health)
        self._registry = ModelRegistry(chat_models, embedding)
        self._drain = Drain(self._registry.fail_all)
        self._replicas = Replicas(watched, embedding.model.name if embedding else None)
        ledger = SharedLedger(serve.get_replica_context().app_name)
        self._observatory = Observability(self._replicas, ledger, settings)
        self._app = create_app(
            self._registry, self._observatory, settings, self._cancel_anywhere, keys, self._drain
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return BackPressure(self._app)

    async def drain(self, grace_seconds: float) -> int:
        return await self._drain(grace_seconds)

    async def cancel(self, name: str, tenant: str | None) -> bool:
        return self._registry.cancel(name, tenant)

    async def observe(self, ask: EventQuery) -> EventReport:
        return self._observatory.stat_logger.event_log.read(ask.cursors or {})

    async def _cancel_anywhere(self, name: str, tenant: str | None) -> bool:
        here = self._registry.cancel(name, tenant)  # no broadcast reaches a draining replica
        asking = self._replicas.broadcast(5, "cancel", name, tenant)
        answers = await detach(asking)
        return True in (answers or ()) or here
