"""HTTP in and out, for every model."""

import asyncio
import contextvars
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from deployments.back_pressure import BackPressure
from deployments.handles import EmbedderHandles, Handles
from deployments.key_policy import load_keys
from deployments.ledger import SharedLedger
from deployments.pool import Pool, PoolLink
from deployments.replica_setup import set_up_replica
from deployments.replicas import Replicas
from octavo import machine
from octavo.api.app import create_app
from octavo.api.catalog import Catalog, EmbeddingOffer, Offer
from octavo.api.drain import Drain
from octavo.api.embeddings import EmbeddingPipeline
from octavo.api.observing import Observatory
from octavo.api.pipeline import Pipeline
from octavo.models.embedding_config import EmbeddingConfig
from octavo.observe.journal import Ask, Report
from octavo.served import ServedModel
from octavo.settings import Settings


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
        offers = []
        watched: list[tuple[str, Pool]] = []
        for model, own, pools in models:
            handles = Handles(model, len(models) == 1, tokenizer, detokenizer, pools)
            offers.append(Offer(model, own, Pipeline(handles, model, own), handles.health))
            watched += [(model.name, pool) for pool in handles.pools]
        embedding = None
        if embedder:
            config, embedders = embedder[0], EmbedderHandles(*embedder)
            pipeline = EmbeddingPipeline(embedders, config, settings)
            embedding = EmbeddingOffer(config, pipeline, embedders.health)
        self._catalog = Catalog(offers, embedding)
        self._drain = Drain(self._catalog.fail_all)
        self._replicas = Replicas(watched, embedding.model.name if embedding else None)
        ledger = SharedLedger(serve.get_replica_context().app_name)
        self._observatory = Observatory(self._replicas, ledger, settings)
        self._app = create_app(
            self._catalog, self._observatory, settings, self._cancel_anywhere, keys, self._drain
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return BackPressure(self._app)

    async def drain(self, grace_seconds: float) -> int:
        return await self._drain(grace_seconds)

    async def cancel(self, name: str, tenant: str | None) -> bool:
        return self._catalog.cancel(name, tenant)

    async def observe(self, ask: Ask) -> Report:
        return self._observatory.accounts.journal.read(ask.cursors or {})

    async def _cancel_anywhere(self, name: str, tenant: str | None) -> bool:
        here = self._catalog.cancel(name, tenant)  # no broadcast reaches a draining replica
        asking = self._replicas.broadcast(5, "cancel", name, tenant)
        answers = await asyncio.create_task(asking, context=contextvars.Context())
        return True in (answers or ()) or here
