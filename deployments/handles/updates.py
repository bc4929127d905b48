"""Brings new weights and adapters to a model's generators, from any ingress."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from deployments.actors.model_versions import ACTOR_NAME
from deployments.ray_compat import serve_logger
from deployments.replica_pool import ReplicaPool
from octavo.config.model_version import ModelVersion, first_version
from octavo.config.settings import Settings
from octavo.errors import RequestError, UnavailableError
from octavo.tasks import detach

_ACTOR_SECONDS, _POLL_SECONDS = 10, 1


class GeneratorHandles:
    """The front end's `Generators`, as calls to a model's pools and to the actor with its version.

    Each request carries the version too, so a generator that missed a change catches up before it
    answers. `tell_ingresses` has every ingress call `refresh`.
    """

    def __init__(
        self,
        settings: Settings,
        pools: list[ReplicaPool],
        tell_ingresses: Callable[[], Awaitable[object]],
    ) -> None:
        self.version, self._pools = first_version(settings), pools
        self._tell_ingresses = tell_ingresses
        self._can_change = bool(settings.update_folders)  # or else there is no actor
        self._seconds = 2 * settings.request_timeout_s  # running requests finish first

    async def start(self) -> None:
        """Reads the current version, and goes on watching it."""
        if self._can_change:
            await self.refresh()
            detach(self._watch())

    async def refresh(self) -> None:
        if self._can_change:
            await self._exchange(self.version, None)

    async def stage(self, folder: str, adapter: str | None) -> str:
        try:
            content, *others = await self._call_all("stage", folder, adapter)
            if set(others) - {content}:
                raise RequestError(f"{folder} differs between the generators' nodes.")
        except RequestError:
            if adapter is None:
                await self._pools_call("discard_staged")
            raise
        return str(content)

    async def commit(self, old: ModelVersion, new: ModelVersion) -> bool:
        return await self._exchange(old, new) == new

    async def update_all(self, adapter: str | None) -> str:
        await self._tell_ingresses()
        return str((await self._call_all("update_to", self.version, adapter))[-1])

    async def reset_prefix_cache(self) -> None:
        await self._call_all("reset_prefix_cache")

    async def _exchange(self, known: ModelVersion, proposed: ModelVersion | None) -> ModelVersion:
        try:
            call = serve.get_deployment_actor(ACTOR_NAME).exchange.remote(known, proposed)
            latest: ModelVersion = await asyncio.wait_for(call, _ACTOR_SECONDS)
        except (RayError, TimeoutError, ValueError) as error:
            serve_logger.warning("the actor with the models' versions does not answer: %r", error)
            raise UnavailableError("The model's version cannot be read. Try again.") from None
        self.version = max(self.version, latest, key=lambda version: version.revision)
        return latest

    async def _watch(self) -> None:
        """Learns of changes that it was not told of, and has new generators catch up unasked."""
        told: dict[str, int] = {}  # a revision, by replica
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
            except UnavailableError:
                continue
            running = {name: pool for pool in self._pools for name in pool.running()}
            for name, pool in running.items():
                if told.get(name) != self.version.revision:
                    detach(self._synchronize(pool, name))
            told = dict.fromkeys(running, self.version.revision)

    async def _synchronize(self, pool: ReplicaPool, replica: str) -> None:
        """Takes a generator's version if only that remembers the latest, or else gives it ours."""
        try:
            own: ModelVersion = await pool.call(replica, _ACTOR_SECONDS, "version")
            if own.deployment == self.version.deployment and own.revision > self.version.revision:
                await self._exchange(own, None)
            elif own.revision < self.version.revision:
                await pool.call(replica, self._seconds, "update_to", self.version, None)
        except (RayError, RayServeException, RequestError, OSError) as error:
            serve_logger.warning("a generator's version is left to its next request: %r", error)

    async def _call_all(self, method: str, *arguments: object) -> list[Any]:
        """Calls every generator, after starting one in an empty pool. A lost one is left out."""
        await asyncio.gather(*(detach(pool.wake()) for pool in self._pools if not pool.running()))
        answers = await self._pools_call(method, *arguments)
        if refusal := next((each for each in answers if isinstance(each, RequestError)), None):
            raise refusal
        if not (results := [each for each in answers if not isinstance(each, BaseException)]):
            raise UnavailableError("No generator answered. Try again.", code="replica_lost")
        return results

    async def _pools_call(self, method: str, *arguments: object) -> list[Any]:
        calls = (detach(pool.call_each(self._seconds, method, *arguments)) for pool in self._pools)
        return [answer for answers in await asyncio.gather(*calls) for _, answer in answers]
