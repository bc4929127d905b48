"""Works out how many replicas a cluster has room for, and how many GPUs some replicas need."""

from collections.abc import Iterable
from dataclasses import dataclass

from octavo.config.settings import Settings
from octavo.errors import StartupError

_ROUNDING = 1e-6  # so that ten shares of 0.1 fill one card


@dataclass(frozen=True)
class Capacity:
    """What a cluster has, or can launch. `cpus` is infinite if it launches nodes."""

    gpus: int
    cpus: float
    machines: int

    def gives_gpu(self, model: Settings) -> bool:
        """Whether the model's generators ask for GPUs."""
        return model.device == "cuda" or (model.device == "auto" and self.gpus > 0)

    def gpus_needed(self, server: Settings, models: list[Settings]) -> int:
        """Counts the cards that the generators, and pooling models with a share, take at most."""
        on_gpu = filter(self.gives_gpu, models)
        shares = [model.gpu_fraction for model in on_gpu for _ in range(model.max_ranks)]
        for plan in server.pooling.values():
            if plan.gpu_fraction and self.gpus:
                shares += [plan.gpu_fraction] * plan.replicas.max
        return _cards_for(shares)

    def require(self, server: Settings, models: list[Settings]) -> None:
        """Raises a `StartupError` if one machine with this capacity cannot hold every replica."""
        needs = {"CPU": (_cpus_needed(models), self.cpus)}
        needs["GPU"] = self.gpus_needed(server, models), self.gpus
        replicas = sum(pool.replicas.max for model in models for pool in model.pools)
        for kind, (needed, available) in needs.items():
            if needed > available:
                beside = " and the embedder" if server.embedding_gpu_fraction else ""
                beside += " and the reranker" if server.rerank_gpu_fraction else ""
                raise StartupError(
                    f"{replicas} generator(s){beside} need {needed} {kind}(s), "
                    f"but this machine has {available:.0f}"
                )

    def with_max_replicas(self, server: Settings) -> list[Settings]:
        """Returns each model's settings, with a number in place of `max_replicas: auto`.

        Those models take one more replica each, in turn, for as long as all would fit at once.
        """
        models = server.each_model()
        growing = [i for i, model in enumerate(models) if model.max_replicas == "auto"]
        for index in growing:
            models[index] = _with_max(models[index], max(models[index].min_replicas, 1))
        growing = [index for index in growing if len(models[index].pools) == 1]
        while growing:
            index, trial = growing.pop(0), list(models)
            trial[index] = _with_max(models[index], models[index].pools[0].replicas.max + 1)
            if self._holds(server, trial, trial[index]):
                models = trial
                growing.append(index)
        return models

    def _holds(self, server: Settings, models: list[Settings], grown: Settings) -> bool:
        """Whether all the models fit at once, now that `grown` has one more replica.

        A second replica of a model on one card, or on one machine's CPUs, would add nothing, and
        so does not count as fitting.
        """
        if _cpus_needed(models) > self.cpus:
            return False
        if self.gives_gpu(grown):
            return max(self.gpus_needed(server, models), grown.max_ranks) <= self.gpus
        return sum(each.max_ranks for each in models if not self.gives_gpu(each)) <= self.machines


def _with_max(model: Settings, replicas: int) -> Settings:
    return model.model_copy(update={"max_replicas": replicas})


def _cpus_needed(models: list[Settings]) -> int:
    return sum(model.max_ranks * (model.threads or 1) for model in models)


def _cards_for(shares: Iterable[float]) -> int:
    """Packs shares onto cards, the largest first, each onto the first card that has room."""
    cards: list[float] = []
    for share in sorted(shares, reverse=True):
        roomy = (i for i, used in enumerate(cards) if used + share <= 1 + _ROUNDING)
        if (index := next(roomy, None)) is None:
            cards.append(share)
        else:
            cards[index] += share
    return len(cards)
