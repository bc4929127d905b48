"""Keeps each model's current version for all ingresses, in an actor that Serve keeps up."""

import ray

from octavo.config.model_version import ModelVersion

ACTOR_NAME = "model_versions"


@ray.remote
class ModelVersionsActor:
    """Orders the changes to each model. If it restarts, the ingresses' copies fill it again."""

    def __init__(self) -> None:
        self._latest: dict[str, ModelVersion] = {}  # by deployment

    def exchange(self, known: ModelVersion, proposed: ModelVersion | None = None) -> ModelVersion:
        """Returns the latest version. That becomes `proposed`, if it was `known` until now."""
        latest = self._latest.get(known.deployment, known)
        if known.revision >= latest.revision:
            latest = proposed or known
        self._latest[known.deployment] = latest
        return latest
