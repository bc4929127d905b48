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
    """The state of one model's deployments, for `/health`."""

    status: Literal["ok", "loading", "failed"]
    runtime: RuntimeInfo | None = None  # None until a generator has run
    generators: tuple[tuple[RuntimeInfo, EngineStats], ...] = ()


class ReplicaCheck(NamedTuple):
    """The result of asking one generator for a token."""

    pool: str
    index_in_pool: int
    replica: str
    error: str | None


class Probe(Protocol):
    """Checks the health of one model's deployments."""

    async def check(self) -> Health:
        """Returns the deployments' state, without generating."""

    async def generate(self) -> list[ReplicaCheck]:
        """Has each running generator make a token."""


@dataclass(frozen=True)
class ChatEntry:
    """A served chat or completion model."""

    model: ServedModel
    settings: Settings
    pipeline: Pipeline
    probe: Probe


@dataclass(frozen=True)
class EmbeddingEntry:
    """The served embedding model."""

    model: EmbeddingConfig
    pipeline: EmbeddingPipeline
    probe: Probe


class ModelRegistry:
    """Finds the model that a request names.

    A lone chat model answers to any name, and so does the embedding model beside it. With several
    models or with adapters, the name must be exact, so that a typo cannot pick the wrong one.
    """

    def __init__(
        self, chat_models: list[ChatEntry], embedding: EmbeddingEntry | None = None
    ) -> None:
        self.chat_models, self.embedding = chat_models, embedding
        self.named: dict[str, ChatEntry | EmbeddingEntry] = {
            name: entry
            for entry in chat_models
            for name in (entry.model.name, *entry.model.adapters)
        }
        self._lenient = len(self.named) == 1
        if embedding:
            self.named[embedding.model.name] = embedding

    @property
    def everything(self) -> list[ChatEntry | EmbeddingEntry]:
        return [*self.chat_models, *filter(None, [self.embedding])]

    def find_any(self, name: object) -> ChatEntry | EmbeddingEntry:
        """Returns the named model, or a named adapter's base model. The default is the first."""
        if isinstance(name, str) and name in self.named:
            return self.named[name]
        if self._lenient or name in (None, ""):
            return self.chat_models[0]
        message = f"There is no model {str(name)[:200]!r}. There are: {', '.join(self.named)}."
        raise NotFoundError(message, "model", "model_not_found")

    def find(self, name: object) -> tuple[ChatEntry, str | None]:
        """Returns the chat model, and the name of the adapter if the request names one."""
        if isinstance(entry := self.find_any(name), EmbeddingEntry):
            message = f"{name!r} is an embedding model, which answers only at /v1/embeddings."
            raise RequestError(message, "model", "model_not_supported")
        return entry, name if isinstance(name, str) and name in entry.model.adapters else None

    def find_embedding(self, name: object) -> EmbeddingEntry:
        if not (entry := self.embedding):
            message = "No embedding model is served. Start the server with --embedding-model."
            raise NotFoundError(message, "model", "model_not_found")
        if self._lenient or name in (None, "") or self.find_any(name) is entry:
            return entry
        message = f"{name!r} is a chat model. The embedding model is {entry.model.name!r}."
        raise RequestError(message, "model", "model_not_supported")

    def cancel(self, name: str, tenant: str | None) -> bool:
        return any([entry.pipeline.cancel(name, tenant) for entry in self.chat_models])  # noqa: C419

    def fail_all(self, error: RequestError) -> None:
        for entry in self.chat_models:
            entry.pipeline.fail_all(error)
