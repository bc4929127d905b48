"""Loads the adapters that `LoRARequest`s name, and unloads the least recently used for room."""

import os
from collections.abc import Iterator

from octavo.errors import NotFoundError, RequestError, StartupError, invalid_field
from octavo.library.local_model import LocalModel
from octavo.library.params import LoRARequest
from octavo.models.lora.config import adapter_weights, pin_adapter


class AdapterCache:
    """The adapters that came by a `lora_path`. Those of `lora_modules` always stay."""

    def __init__(self, local: LocalModel) -> None:
        self._local = local
        self._loaded: dict[str, LoRARequest] = {}  # by name, the least recently used first

    def rounds(self, wanted: list[LoRARequest | None]) -> Iterator[list[int]]:
        """Loads as many of a call's adapters as fit at once, and yields their prompts' indices."""
        local, distinct = self._local, list(dict.fromkeys(filter(None, wanted)))
        if len({each.lora_name for each in distinct}) < len(distinct):
            raise invalid_field("lora_request", "two different adapters have the same name")
        for each in distinct:
            if not each.lora_path and each.lora_name not in local.model.adapters:
                raise NotFoundError(f"lora_modules has no {each.lora_name!r}: give its lora_path.")
            if each.lora_path and each.lora_name in local.model.adapters:
                raise invalid_field("lora_request", f"lora_modules has the name {each.lora_name!r}")
        folders = {each: self._find(each) for each in distinct if each.lora_path}
        room = max(1, local.settings.max_loras - len(local.model.adapters))
        for start in range(0, max(len(folders), 1), room):
            now = list(folders)[start : start + room]
            for adapter in now:
                local.run_to_end(self._load(adapter, folders[adapter], keep=now))
            yield [
                index
                for index, each in enumerate(wanted)
                if each in now or (start == 0 and each not in folders)
            ]

    def clear(self) -> None:
        """Unloads what a later request would load again."""
        for name in list(self._loaded):
            self._local.run_to_end(self._unload(name))

    def _find(self, adapter: LoRARequest) -> str:
        """Returns an adapter's folder. One on the hub is downloaded."""
        name, source = (
            adapter.lora_name,
            self._local.settings.source_of(os.fspath(adapter.lora_path)),
        )
        if self._loaded.get(name) == adapter and (at := self._local.stages.version.adapters[name]):
            return at.folder
        try:
            return str(adapter_weights(name, pin_adapter(name, source)).parent)
        except StartupError as error:
            raise RequestError(str(error), "lora_request") from None

    async def _load(self, adapter: LoRARequest, folder: str, keep: list[LoRARequest]) -> None:
        local, name = self._local, adapter.lora_name
        if self._loaded.get(name) != adapter:
            unused = [held for held in self._loaded if all(held != k.lora_name for k in keep)]
            is_full = len(local.updates.adapters) >= local.settings.max_loras
            if name not in self._loaded and is_full and unused:
                await self._unload(unused[0])
            await local.updates.load_adapter(name, folder, in_place=True)
        self._loaded.pop(name, None)
        self._loaded[name] = adapter

    async def _unload(self, name: str) -> None:
        await self._local.updates.unload_adapter(name)
        del self._loaded[name]
