"""The models behind one ingress, and which of them a request means."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.engine.types import EngineStats, RuntimeInfo
from octavo.errors import NotFoundError, RequestError
from octavo.frontend.embeddings import EmbeddingPipeline
from octavo.frontend.pipeline import Pipeline
from octavo.models.pooling.config import EmbeddingConfig


@dataclass(frozen=True)
class Health:
    status: Literal["ok", "loading", "failed"]
    runtime: RuntimeInfo | None = None  # None until a generator has run
    generators: tuple[tuple[RuntimeInfo, EngineStats], ...] = ()


class ReplicaCheck(NamedTuple):
    pool: str
    place: int
    replica: str
    error: str | None


class Probe(Protocol):
    async def look(self) -> Health: ...

    async def generate(self) -> list[ReplicaCheck]:
        """Has each running generator make a token."""


@dataclass(frozen=True)
class ChatEntry:
    model: ServedModel
    settings: Settings
    pipeline: Pipeline
    probe: Probe


@dataclass(frozen=True)
class EmbeddingEntry:
    model: EmbeddingConfig
    pipeline: EmbeddingPipeline
    probe: Probe


class ModelRegistry:
    """A lone chat model answers to any name, and so does the embedding model beside it.

    Among several, or with adapters, a mistyped name must not pass for another.
    """

    def __init__(
        self, chat_models: list[ChatEntry], embedding: EmbeddingEntry | None = None
    ) -> None:
        self.chat_models, self.embedding = chat_models, embedding
        self.named: dict[str, ChatEntry | EmbeddingEntry] = {
            name: offer
            for offer in chat_models
            for name in (offer.model.name, *offer.model.adapters)
        }
        self._lenient = len(self.named) == 1
        if embedding:
            self.named[embedding.model.name] = embedding

    @property
    def everything(self) -> list[ChatEntry | EmbeddingEntry]:
        return [*self.chat_models, *filter(None, [self.embedding])]

    def find_any(self, name: object) -> ChatEntry | EmbeddingEntry:
        """No name means the first chat model, and an adapter's means its base."""
        if isinstance(name, str) and name in self.named:
            return self.named[name]
        if self._lenient or name in (None, ""):
            return self.chat_models[0]
        message = f"There is no model {str(name)[:200]!r}. There are: {', '.join(self.named)}."
        raise NotFoundError(message, "model", "model_not_found")

    def find(self, name: object) -> tuple[ChatEntry, str | None]:
        """A chat model, and which of its adapters is meant."""
        if isinstance(offer := self.find_any(name), EmbeddingEntry):
            message = f"{name!r} is an embedding model, which answers only at /v1/embeddings."
            raise RequestError(message, "model", "model_not_supported")
        return offer, name if isinstance(name, str) and name in offer.model.adapters else None

    def find_embedding(self, name: object) -> EmbeddingEntry:
        if not (offer := self.embedding):
            message = "No embedding model is served. Start the server with --embedding-model."
            raise NotFoundError(message, "model", "model_not_found")
        if self._lenient or name in (None, "") or self.find_any(name) is offer:
            return offer
        message = f"{name!r} is a chat model. The embedding model is {offer.model.name!r}."
        raise RequestError(message, "model", "model_not_supported")

    def cancel(self, name: str, tenant: str | None) -> bool:
        return any([offer.pipeline.cancel(name, tenant) for offer in self.chat_models])  # noqa: C419

    def fail_all(self, error: RequestError) -> None:
        for offer in self.chat_models:
            offer.pipeline.fail_all(error)
