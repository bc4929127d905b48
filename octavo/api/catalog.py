"""The models behind one ingress, and which of them a request means."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from octavo.api.embeddings import EmbeddingPipeline
from octavo.api.pipeline import Pipeline
from octavo.engine.messages import Runtime, Stats
from octavo.errors import RequestError
from octavo.models.embedding_config import EmbeddingConfig
from octavo.served import ServedModel
from octavo.settings import Settings


@dataclass(frozen=True)
class Health:
    status: Literal["ok", "loading", "failed"]
    runtime: Runtime | None = None  # None until a generator has run
    generators: tuple[tuple[Runtime, Stats], ...] = ()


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
class Offer:
    model: ServedModel
    settings: Settings
    pipeline: Pipeline
    probe: Probe


@dataclass(frozen=True)
class EmbeddingOffer:
    model: EmbeddingConfig
    pipeline: EmbeddingPipeline
    probe: Probe


class Catalog:
    """A lone chat model answers to any name, and so does the embedding model beside it.

    Among several, or with adapters, a mistyped name must not pass for another.
    """

    def __init__(self, offers: list[Offer], embedding: EmbeddingOffer | None = None) -> None:
        self.offers, self.embedding = offers, embedding
        self.named: dict[str, Offer | EmbeddingOffer] = {
            name: offer for offer in offers for name in (offer.model.name, *offer.model.adapters)
        }
        self._lenient = len(self.named) == 1
        if embedding:
            self.named[embedding.model.name] = embedding

    @property
    def everything(self) -> list[Offer | EmbeddingOffer]:
        return [*self.offers, *filter(None, [self.embedding])]

    def find_any(self, name: object) -> Offer | EmbeddingOffer:
        """No name means the first chat model, and an adapter's means its base."""
        if isinstance(name, str) and name in self.named:
            return self.named[name]
        if self._lenient or name in (None, ""):
            return self.offers[0]
        message = f"There is no model {str(name)[:200]!r}. There are: {', '.join(self.named)}."
        raise RequestError(message, "model", "model_not_found", 404)

    def find(self, name: object) -> tuple[Offer, str | None]:
        """A chat model, and which of its adapters is meant."""
        if isinstance(offer := self.find_any(name), EmbeddingOffer):
            message = f"{name!r} is an embedding model, which answers only at /v1/embeddings."
            raise RequestError(message, "model", "model_not_supported")
        return offer, name if isinstance(name, str) and name in offer.model.adapters else None

    def find_embedding(self, name: object) -> EmbeddingOffer:
        if not (offer := self.embedding):
            message = "No embedding model is served. Start the server with --embedding-model."
            raise RequestError(message, "model", "model_not_found", 404)
        if self._lenient or name in (None, "") or self.find_any(name) is offer:
            return offer
        message = f"{name!r} is a chat model. The embedding model is {offer.model.name!r}."
        raise RequestError(message, "model", "model_not_supported")

    def cancel(self, name: str, tenant: str | None) -> bool:
        return any([offer.pipeline.cancel(name, tenant) for offer in self.offers])  # noqa: C419

    def fail_all(self, error: RequestError) -> None:
        for offer in self.offers:
            offer.pipeline.fail_all(error)
