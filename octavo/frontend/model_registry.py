"""The models behind one ingress, and which of them a request means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

from octavo.config.served_model import PoolingConfig, ServedModel
from octavo.config.settings import Settings
from octavo.engine.types import EngineStats, RuntimeInfo
from octavo.errors import NotFoundError, RequestError
from octavo.frontend.embeddings import EmbeddingPipeline
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.pooling import Embedders
from octavo.frontend.rerank import RerankPipeline
from octavo.frontend.updates import Updates
from octavo.models.pooling.config import EmbeddingConfig
from octavo.models.pooling.rerank_config import RerankConfig

# By task: what such a model is called, where it answers, and the flag that adds one.
_TASKS = {
    "generate": ("chat model", "/v1/chat/completions", "--model"),
    "embed": ("embedding model", "/v1/embeddings", "--embedding-model"),
    "rerank": ("reranker", "/v1/rerank", "--rerank-model"),
}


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
    updates: Updates


@dataclass(frozen=True)
class EmbeddingEntry:
    """The served embedding model."""

    model: EmbeddingConfig
    settings: Settings
    pipeline: EmbeddingPipeline
    probe: Probe


@dataclass(frozen=True)
class RerankEntry:
    """The served reranker."""

    model: RerankConfig
    settings: Settings
    pipeline: RerankPipeline
    probe: Probe


Entry = ChatEntry | EmbeddingEntry | RerankEntry
Kind = TypeVar("Kind", ChatEntry, EmbeddingEntry, RerankEntry)


def pooling_entry(
    model: PoolingConfig, settings: Settings, embedders: Embedders, probe: Probe
) -> Entry:
    """Makes the entry of an embedding model or a reranker, with its pipeline."""
    if isinstance(model, RerankConfig):
        return RerankEntry(model, settings, RerankPipeline(embedders, model, settings), probe)
    return EmbeddingEntry(model, settings, EmbeddingPipeline(embedders, model, settings), probe)


class ModelRegistry:
    """Finds the model that a request names.

    A lone chat model answers to any name, and so do an embedding model and a reranker beside it or
    alone. With several chat models or with adapters, the name must be exact, so that a typo cannot
    pick the wrong one.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        """The chat models come first among `entries`."""
        self.everything = list(entries)
        self.chat_models = [entry for entry in entries if isinstance(entry, ChatEntry)]
        has_adapters = any(e.model.adapters or e.settings.max_loras for e in self.chat_models)
        self._lenient = len(self.chat_models) <= 1 and not has_adapters

    @property
    def named(self) -> dict[str, Entry]:
        """Every model by its name, and every base model by the names of its present adapters."""
        named: dict[str, Entry] = {
            name: entry
            for entry in self.chat_models
            for name in (entry.model.name, *entry.updates.adapters)
        }
        return named | {entry.model.name: entry for entry in self.everything}

    def find_any(self, name: object) -> Entry:
        """Returns the named model, or a named adapter's base model. The default is the first."""
        if isinstance(name, str) and (entry := self.named.get(name)):
            return entry
        if self._lenient or name in (None, ""):
            return self.everything[0]
        message = f"There is no model {str(name)[:200]!r}. There are: {', '.join(self.named)}."
        raise NotFoundError(message, "model", "model_not_found")

    def find(self, name: object) -> tuple[ChatEntry, str | None]:
        """Returns the chat model, and the name of the adapter if the request names one."""
        if not isinstance(entry := self.find_any(name), ChatEntry):
            raise _other_task(entry)
        return entry, name if isinstance(name, str) and name in entry.updates.adapters else None

    def find_embedding(self, name: object) -> EmbeddingEntry:
        return self._find_only(EmbeddingEntry, "embed", name)

    def find_reranker(self, name: object) -> RerankEntry:
        return self._find_only(RerankEntry, "rerank", name)

    def _find_only(self, kind: type[Kind], task: str, name: object) -> Kind:
        """Returns the one model of a task, unless the request names another."""
        if not (entry := next((each for each in self.everything if isinstance(each, kind)), None)):
            noun, _, flag = _TASKS[task]
            message = f"No {noun} is served. Start the server with {flag}."
            raise NotFoundError(message, "model", "model_not_found")
        if self._lenient or name in (None, "") or self.find_any(name) is entry:
            return entry
        raise _other_task(self.find_any(name), f" The {_TASKS[task][0]} is {entry.model.name!r}.")

    def cancel(self, name: str, tenant: str | None) -> bool:
        return any([entry.pipeline.cancel(name, tenant) for entry in self.chat_models])  # noqa: C419

    def fail_all(self, error: RequestError) -> None:
        for entry in self.chat_models:
            entry.pipeline.fail_all(error)


def _other_task(entry: Entry, advice: str = "") -> RequestError:
    noun, path, _ = _TASKS[entry.model.task]
    message = f"{entry.model.name!r} is the server's {noun}, which answers at {path}.{advice}"
    return RequestError(message, "model", "model_not_supported")
