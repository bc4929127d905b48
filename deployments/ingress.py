"""The ingress deployment: HTTP in and out, for every model."""

import asyncio
import contextlib
import functools
from typing import Any, NamedTuple

from ray import serve
from starlette.types import ASGIApp

from deployments.actors.metrics_aggregator import MetricsAggregatorClient
from deployments.handles.replicas import ServeReplicas
from deployments.handles.stages import EmbedderHandles, StageHandles
from deployments.handles.updates import GeneratorHandles
from deployments.key_policy import load_keys
from deployments.proxy.back_pressure import BackPressure
from deployments.replica_pool import PoolHandle, ReplicaPool
from deployments.rpc_replica import RpcReplica
from octavo import machine
from octavo.api.app import ApiServer
from octavo.api.forwarding import HTTP, answer_with
from octavo.api.image_urls import fetch_image
from octavo.config.served_model import PoolingConfig, ServedModel
from octavo.config.settings import Settings
from octavo.frontend.images import ImagePipeline
from octavo.frontend.model_registry import ChatEntry, Entry, ModelRegistry, pooling_entry
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.pooling import STAGES
from octavo.frontend.updates import Updates
from octavo.observability.event_log import EventQuery, EventReport
from octavo.tasks import detach

_BROADCAST_SECONDS, _FLUSH_SECONDS = 5, 2


class ChatDeployments(NamedTuple):
    """One chat model, with the handles of the deployments that serve it."""

    model: ServedModel
    settings: Settings
    tokenizer: Any
    detokenizer: Any
    pools: list[PoolHandle]
    vision_encoder: Any | None


class Ingress(RpcReplica):
    """Serves the HTTP API, and owns each request from its arrival to its last byte.

    It calls the other deployments, and a request outlives any of their replicas.
    """

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        key_variables: list[str],
        chat_models: list[ChatDeployments],
        pooling_models: list[tuple[PoolingConfig, Any]],
    ) -> None:
        super().__init__()
        keys = await asyncio.to_thread(load_keys, settings, key_variables)
        machine.prepare_threads()
        entries: list[Entry] = []
        pools: list[tuple[str, ReplicaPool]] = []
        kinds: dict[str, tuple[str, str]] = {}
        self._generators: list[GeneratorHandles] = []
        for model, own, tokenizer, detokenizer, own_pools, vision_encoder in chat_models:
            stages = tokenizer, detokenizer, own_pools, vision_encoder
            handles = StageHandles(model, own, self._refresh_all, len(chat_models) == 1, *stages)
            await handles.generators.start()
            self._generators.append(handles.generators)
            fetch = functools.partial(fetch_image, own.allowed_media_domains)
            pipeline = Pipeline(handles, model, own, ImagePipeline(own, handles.vision, fetch))
            updates = Updates(handles.generators, model, own)
            entries.append(ChatEntry(model, own, pipeline, handles.health, updates))
            pools += [(model.name, pool) for pool in handles.pools]
            if vision_encoder:
                kinds[vision_encoder.deployment_name] = "vision_encoder", model.name
        for config, handle in pooling_models:
            embedders = EmbedderHandles(config, handle)
            entries.append(pooling_entry(config, settings, embedders, embedders.health))
            kinds[handle.deployment_name] = STAGES[config.task], config.name
        self._replicas = ServeReplicas(pools, kinds)
        aggregator = MetricsAggregatorClient(serve.get_replica_context().app_name)
        registry = ModelRegistry(entries)
        self._server = ApiServer(
            settings, keys, registry, self._replicas, aggregator.post, self._cancel_anywhere
        )
        self.rpc.duplex(HTTP, answer_with(self._server.app))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        """Serve's hook: returns the app for the requests that the proxy does not send by RPC."""
        return BackPressure(self._server.app)

    async def drain(self, grace_seconds: float) -> int:
        """Refuses new requests and waits for the open ones. Returns how many there were."""
        count = await self._server.drain(grace_seconds)
        await self._send_traces()
        return count

    async def __del__(self) -> None:
        await super().__del__()
        if hasattr(self, "_server"):  # or else its constructor failed
            await self._send_traces()

    async def cancel(self, name: str, tenant: str | None) -> bool:
        """Aborts a request if this replica has it, and returns whether it did."""
        return self._server.registry.cancel(name, tenant)

    async def refresh(self) -> None:
        """Reads the models' versions, which another ingress has changed."""
        for generators in self._generators:
            await generators.refresh()

    async def observe(self, query: EventQuery) -> EventReport:
        """Returns this replica's recent request events, for another ingress's event hub."""
        return self._server.stat_logger.event_log.read(query.cursors or {})

    async def _send_traces(self) -> None:
        if tracer := self._server.stat_logger.tracer:
            with contextlib.suppress(TimeoutError):  # the collector may be down
                await asyncio.wait_for(asyncio.to_thread(tracer.flush), _FLUSH_SECONDS)

    async def _refresh_all(self) -> None:
        await self._replicas.broadcast(_BROADCAST_SECONDS, "refresh")

    async def _cancel_anywhere(self, name: str, tenant: str | None) -> bool:
        """Aborts a request at whichever ingress replica has it."""
        found_here = await self.cancel(name, tenant)  # no broadcast reaches a draining replica
        answers = await detach(self._replicas.broadcast(_BROADCAST_SECONDS, "cancel", name, tenant))
        return found_here or True in (answers or ())
