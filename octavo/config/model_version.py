"""Says which weights and LoRA adapters a model has now, after the changes made at run time."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo import fingerprint
from octavo.config.settings import Settings


class HashedFolder(NamedTuple):
    """A checkpoint or an adapter, as it was when it was first loaded."""

    folder: str
    content_hash: str


@dataclass(frozen=True)
class ModelVersion:
    """All that a new generator needs to catch up. None stands for the files in the settings."""

    deployment: str  # a hash of the settings, since in a redeploy two deployments run side by side
    revision: int  # 0 at the start, and then the time of the last change in nanoseconds
    weights: HashedFolder | None
    adapters: dict[str, HashedFolder | None]


def first_version(settings: Settings) -> ModelVersion:
    """Returns the version that a model starts with."""
    deployment = fingerprint.digest(settings.model_dump())
    return ModelVersion(deployment, 0, None, dict.fromkeys(settings.lora_modules))
