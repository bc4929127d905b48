"""Changes a model's weights and adapters on all its generators, wholly or not at all.

Every generator first stages the new files. Only if all of them can is a new `ModelVersion`
committed, which they then follow.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from octavo.config.model_version import HashedFolder, ModelVersion
from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.errors import NotFoundError, RequestError, invalid_field


class Generators(Protocol):
    """One model's generators. In a server these are remote calls."""

    version: ModelVersion  # the latest that is known here

    async def stage(self, folder: str, adapter: str | None) -> str:
        """Has each stage a checkpoint, or an adapter of this name. Returns the content's hash."""

    async def commit(self, old: ModelVersion, new: ModelVersion) -> bool:
        """Replaces the version. If `old` is no longer the latest, it returns False."""

    async def update_all(self, adapter: str | None) -> str:
        """Waits until each has the latest version. Returns the fingerprint for that adapter."""

    async def reset_prefix_cache(self) -> None: ...


class Updates:
    """The changes that one model takes. Each returns the `system_fingerprint` of what it made."""

    def __init__(self, generators: Generators, model: ServedModel, settings: Settings) -> None:
        self.generators, self._model, self._settings = generators, model, settings

    @property
    def adapters(self) -> list[str]:
        return list(self.generators.version.adapters)

    async def update_weights(self, folder: str) -> str:
        self.require_text_model()
        return await self.commit_weights(
            HashedFolder(folder, await self.generators.stage(folder, None))
        )

    async def commit_weights(self, files: HashedFolder) -> str:
        """Moves to weights that are staged already."""
        return await self._commit(lambda version: replace(version, weights=files))

    async def load_adapter(self, name: str, folder: str, in_place: bool = False) -> str:
        """Adds an adapter. With `in_place` it may replace one of the same name."""
        self._require_room(self.generators.version, name, in_place)
        files = HashedFolder(folder, await self.generators.stage(folder, name))

        def add(version: ModelVersion) -> ModelVersion:
            self._require_room(version, name, in_place)
            return replace(version, adapters=version.adapters | {name: files})

        return await self._commit(add, name)

    async def unload_adapter(self, name: str) -> str:
        """Removes an adapter. Its running requests finish."""

        def remove(version: ModelVersion) -> ModelVersion:
            if name not in version.adapters:
                raise NotFoundError(
                    f"There is no adapter {name!r}.", "lora_name", "model_not_found"
                )
            self._require_slots()
            return replace(
                version, adapters={n: f for n, f in version.adapters.items() if n != name}
            )

        return await self._commit(remove)

    def require_text_model(self) -> None:
        """Refuses new weights for a model whose vision encoder would keep the old ones."""
        if self._model.vision:
            message = "A vision encoder's weights cannot be replaced: set language_model_only."
            raise RequestError(message, code="model_not_supported")

    def _require_slots(self) -> None:
        if not self._settings.max_loras:
            message = "Adapters cannot change at run time, since max_loras is not set."
            raise RequestError(message, code="model_not_supported")

    def _require_room(self, version: ModelVersion, name: str, in_place: bool) -> None:
        self._require_slots()
        if name in version.adapters and not in_place:
            raise invalid_field("lora_name", f"{name!r} is loaded; set load_inplace to replace it")
        if name not in version.adapters and len(version.adapters) >= self._settings.max_loras:
            limit = f"max_loras is {self._settings.max_loras}"
            raise invalid_field("lora_name", f"{limit}: unload an adapter first")

    async def _commit(
        self, change: Callable[[ModelVersion], ModelVersion], adapter: str | None = None
    ) -> str:
        while True:
            old = self.generators.version
            new = replace(change(old), revision=max(time.time_ns(), old.revision + 1))
            if await self.generators.commit(old, new):
                return self._model.system_fingerprint(await self.generators.update_all(adapter))
