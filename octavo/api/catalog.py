"""The models behind one ingress, and which of them a request means."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from octavo.api.pipeline import Pipeline
from octavo.engine.messages import Runtime, Stats
from octavo.errors import RequestError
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


class Catalog:
    def __init__(self, offers: list[Offer]) -> None:
        self.offers = offers
        self._named = {offer.model.name: offer for offer in offers}

    def find(self, name: object) -> Offer:
        """A lone model answers to any name, and the first of several to none."""
        if len(self.offers) == 1 or name in (None, ""):
            return self.offers[0]
        if isinstance(name, str) and name in self._named:
            return self._named[name]
        message = f"There is no model {str(name)[:200]!r}. There are: {', '.join(self._named)}."
        raise RequestError(message, "model", "model_not_found", 404)

    def cancel(self, name: str) -> bool:
        return any([offer.pipeline.cancel(name) for offer in self.offers])  # noqa: C419
