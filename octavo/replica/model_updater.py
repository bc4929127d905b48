"""Moves one generator to new weights and adapters, so that no answer mixes two versions.

New weights are staged while the engine runs. Then new requests wait, running ones finish, and the
weights are copied in. An adapter goes into a free slot, and nothing waits for that.

An admitted request gets a fingerprint of two parts, `start/now`. The first names the generator as
it started, for routing. The second names all that decides the request's logits.
"""

import asyncio
import collections
import functools
import logging
import time
from collections.abc import Mapping
from dataclasses import replace

import xxhash
from torch import Tensor, uint8

from octavo import fingerprint, machine
from octavo.config.model_version import HashedFolder, ModelVersion, first_version
from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.live_weights import LiveWeights, StagedWeights
from octavo.engine.types import VERSION_REPLACED, Request
from octavo.errors import NotFoundError, RequestError, UnavailableError
from octavo.models.loader.source import ModelSource
from octavo.replica.engine_loop import EngineLoop
from octavo.replica.model_hashes import ModelHashes
from octavo.replica.output_streams import Admit
from octavo.replica.update_files import read_update, refusing_update
from octavo.tasks import detach

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.005
_RETRY_SECONDS = 10  # between two tries at a version whose files could not be loaded


class ModelUpdater:
    """Updates one engine, and holds new requests back meanwhile. Use it from one event loop."""

    def __init__(
        self,
        engine: Engine,
        loop: EngineLoop,
        config: EngineConfig,
        settings: Settings,
        hashes: ModelHashes,
    ) -> None:
        self._engine, self._loop, self._config = engine, loop, config
        self.folders: tuple[str, ...] | None = settings.update_folders  # None allows any
        self.version = first_version(settings)
        self.hashes = self._first = hashes
        self.start_fingerprint = fingerprint.digest(hashes)
        # What the engine calls each adapter. One that came at run time goes by its hash.
        self._keys = {name: name for name in hashes.adapters}
        self.staged: tuple[str, StagedWeights] | None = None  # with their hash
        self._changing, self._is_open = asyncio.Lock(), asyncio.Event()
        self._is_open.set()
        self._staging = asyncio.Lock()  # of weights, which takes too long to hold `_changing`
        self._admitting = collections.Counter[str | None]()  # let in but not queued, by adapter
        self._failure = 0, 0.0, ""  # the last one's revision, time and message

    async def admit(self, admit: Admit, requests: list[Request]) -> RequestError | None:
        """Passes one call's requests to `admit`, marked with the version that will answer them."""
        while not self._is_open.is_set():
            await self._is_open.wait()
        name, earlier = requests[0].adapter, requests[0].fingerprint
        if name not in self._keys:  # a decode replica sends the key
            name = next((each for each, key in self._keys.items() if key == name), name)
        if name is not None and name not in self._keys:
            if self.version.revision:
                return NotFoundError(f"The adapter {name!r} is unloaded.", code="model_not_found")
            message = f"No generator with the adapter {name!r} is up."
            return UnavailableError(message, code="replica_lost")
        now, key = self.hashes.fingerprint(name), self._keys.get(name or "")
        if earlier and not earlier.endswith(now):
            if earlier.startswith(self.start_fingerprint):
                message = "The generator was lost, and the answer's weights have been replaced."
                return UnavailableError(message, code=VERSION_REPLACED)
            message = "No generator that would go on with the same answer is left."
            return UnavailableError(message, code="replica_lost")
        marked = f"{self.start_fingerprint}/{now}"
        self._admitting.update([key])
        try:
            return await admit([replace(r, adapter=key, fingerprint=marked) for r in requests])
        finally:
            self._admitting -= collections.Counter([key])

    async def stage(self, folder: str, adapter: str | None = None) -> str:
        """Loads and checks new weights, or an `adapter` of that name, and returns their hash.

        No request gets them until `update_to`. A failure raises a `RequestError`.
        """
        source = ModelSource(folder)
        if adapter is None:
            return (await self._stage_weights(source, self.folders))[0]
        content, staged = await self._read_adapter(adapter, source, self.folders)
        async with self._changing:
            await self._place(content, staged, keep=set())
        return content

    async def stage_tensors(self, tensors: Mapping[str, Tensor]) -> str:
        """As `stage`, for weights in memory."""
        if odd := [name for name, each in tensors.items() if not isinstance(each, Tensor)]:
            raise RequestError(f"{odd[0]} is not a torch tensor", code="invalid_update")
        async with self._staging:
            with refusing_update():
                staged = await asyncio.to_thread(self._weights.stage_tensors, tensors)
            self.staged = await asyncio.to_thread(_hash_of, tensors), staged
            return self.staged[0]

    async def update_to(self, version: ModelVersion) -> UnavailableError | None:
        """Moves to a version if it is newer, and stages whatever is not yet staged.

        Returns an error if its files cannot be loaded.
        """
        if (
            version.deployment != self.version.deployment
            or version.revision <= self.version.revision
        ):
            return None
        failure = await asyncio.shield(detach(self._update_to(version)))
        return UnavailableError(failure, code="replica_lost") if failure else None

    async def reset_prefix_cache(self) -> None:
        await self._loop.between_steps(self._engine.scheduler.prefix_cache.reset)

    @property
    def _weights(self) -> LiveWeights:
        if not self._engine.weights or self._engine.runtime.ranks > 1:
            message = "Changes at run time need the native backend, with no tensor parallelism."
            raise RequestError(message, code="model_not_supported")
        return self._engine.weights

    async def _update_to(self, version: ModelVersion) -> str | None:
        """Returns why it could not, if so."""
        async with self._changing:
            revision, failed_at, message = self._failure
            if version.revision <= self.version.revision:
                return None
            if version.revision == revision and time.monotonic() - failed_at < _RETRY_SECONDS:
                return message
            try:
                await self._apply(version)
                machine.return_freed_memory()
            except RequestError as error:
                message = f"A generator cannot load the model's current version: {error}"
                logger.error("%s", message)
                self._failure = version.revision, time.monotonic(), message
                return message
            return None

    async def _apply(self, version: ModelVersion) -> None:
        first, adapters = self._first, version.adapters.items()
        weights = version.weights.content_hash if version.weights else first.weights
        adapter_hashes = {
            name: at.content_hash if at else first.adapters[name] for name, at in adapters
        }
        keys = {name: at.content_hash if at else name for name, at in adapters}
        is_new, staged_weights = weights != self.hashes.weights, self.staged
        if is_new and not (staged_weights and staged_weights[0] == weights):
            source, folders = self._find(version.weights, self._config.source)
            staged_weights = await self._stage_weights(source, folders)
            _require_same(source, weights, staged_weights[0])
        slots = self._weights.adapters.slots
        if len({*keys.values(), *self._keys.values()}) > len(slots):  # it is several changes behind
            self._keys = dict(self._keys.items() & keys.items())
        for name, at in adapters:
            if keys[name] not in slots:
                source, folders = self._find(at, self._config.lora_modules.get(name))
                content, staged = await self._read_adapter(name, source, folders)
                _require_same(source, adapter_hashes[name], content)
                await self._place(keys[name], staged, keep={*keys.values()})
        if is_new and staged_weights:
            await self._swap_weights(staged_weights[1])
        if self.staged and self.staged[0] == weights:
            self.staged = None
        self.version, self._keys = version, keys
        self.hashes = ModelHashes(first.setup, weights, adapter_hashes)
        self._is_open.set()

    async def _swap_weights(self, staged: StagedWeights) -> None:
        """Holds new requests back, waits for the running ones, and copies the weights in."""
        self._is_open.clear()
        while self._loop.is_alive and (self._admitting or not self._loop.idle):
            await asyncio.sleep(_POLL_SECONDS)
        await self._loop.between_steps(functools.partial(self._weights.write, staged))
        await self.reset_prefix_cache()

    def _find(
        self, files: HashedFolder | None, at_start: ModelSource | None
    ) -> tuple[ModelSource, tuple[str, ...] | None]:
        """Returns where files are, and the folders that they must lie in."""
        if files:
            return ModelSource(files.folder), self.folders
        assert at_start
        return at_start, None

    async def _stage_weights(
        self, source: ModelSource, folders: tuple[str, ...] | None
    ) -> tuple[str, StagedWeights]:
        stage = functools.partial(self._weights.stage_folder, source)
        async with self._staging:
            self.staged = None  # frees their memory first
            self.staged = await asyncio.to_thread(read_update, source, None, folders, stage)
            return self.staged

    async def _read_adapter(
        self, name: str, source: ModelSource, folders: tuple[str, ...] | None
    ) -> tuple[str, list[Tensor]]:
        stage = functools.partial(self._weights.stage_adapter, name, source)
        return await asyncio.to_thread(read_update, source, name, folders, stage)

    async def _place(self, key: str, staged: list[Tensor], keep: set[str]) -> None:
        """Writes an adapter into a slot. If all are taken, it waits for an old one's requests."""
        adapters = self._weights.adapters
        while key not in adapters.slots:
            taken = {*keep, *self._keys.values(), *self._admitting, *self._loop.adapters_in_use()}
            free = [i for i, held in enumerate(adapters.slots) if held is None or held not in taken]
            if free:
                write = functools.partial(adapters.write, free[0], key, staged)
                await self._loop.between_steps(write)
            else:
                await asyncio.sleep(_POLL_SECONDS)


def _require_same(source: ModelSource, expected: str, found: str) -> None:
    if found != expected:
        raise RequestError(f"{source.model} has changed since it was first loaded")


def _hash_of(tensors: Mapping[str, Tensor]) -> str:
    def describe(tensor: Tensor) -> object:
        data = tensor.detach().cpu().contiguous().view(-1).view(uint8).numpy()
        return tensor.dtype, xxhash.xxh3_128_hexdigest(data.data)

    return fingerprint.digest({name: describe(tensor) for name, tensor in tensors.items()})
