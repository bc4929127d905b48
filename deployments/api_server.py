"""Joins the front end and the HTTP routes into one ASGI application. It does not import Ray.

The `Ingress` deployment gives it stages that are Ray handles. The tests give it stages that run in
their own process.
"""

from collections.abc import Awaitable, Callable

from octavo.api.app import create_app
from octavo.api.middleware.drain import Drain
from octavo.api.routes.observability import Observability
from octavo.config.api_keys import KeyStore
from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.frontend.embeddings import Embedders, EmbeddingPipeline
from octavo.frontend.model_registry import ChatEntry, EmbeddingEntry, ModelRegistry, Probe
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.stages import Stages
from octavo.models.pooling.config import EmbeddingConfig
from octavo.observability.event_hub import Replicas
from octavo.observability.metrics_aggregator import PostUpdate


class ApiServer:
    """One ingress's ASGI `app`, with its model `registry`, its `drain` and its `observability`.

    `cancel_anywhere` aborts a request by its id and tenant, at whichever ingress has it. Make the
    server on the event loop that will run it.
    """

    def __init__(
        self,
        settings: Settings,
        keys: KeyStore,
        chat_models: list[tuple[ServedModel, Settings, Stages, Probe]],
        embedding_model: tuple[EmbeddingConfig, Embedders, Probe] | None,
        replicas: Replicas,
        post_metrics: PostUpdate,
        cancel_anywhere: Callable[[str, str | None], Awaitable[bool]],
    ) -> None:
        chat = [
            ChatEntry(model, own, Pipeline(stages, model, own), probe)
            for model, own, stages, probe in chat_models
        ]
        embedding = None
        if embedding_model:
            config, stage, probe = embedding_model
            embedding = EmbeddingEntry(config, EmbeddingPipeline(stage, config, settings), probe)
        self.registry = ModelRegistry(chat, embedding)
        self.drain = Drain(self.registry.fail_all)
        self.observability = Observability(replicas, post_metrics, settings)
        self.app = create_app(
            self.registry, self.observability, settings, cancel_anywhere, keys, self.drain
        )
