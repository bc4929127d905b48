"""One model's stages, as the ingress reaches them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import grpc
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.handles.health import HealthProbe
from deployments.replica_pool import Pool, PoolLink
from octavo.config.served_model import ServedModel
from octavo.engine.types import Ack, Output, Request
from octavo.errors import RequestError, one_line
from octavo.models.pooling.config import EmbeddingConfig
from octavo.models.pooling.inputs import EmbedJob, Passage, ReadJob
from octavo.tasks import detach
from octavo.tokenizer.detokenizer import Decoded, DecodeJob
from octavo.tokenizer.types import Encoded, EncodeJob

_RETRY_PAUSES = 0, 0.5, 2  # seconds
# A call to a node that is cut off gets no error. The tokenizer's may wait behind large texts.
_DECODE_SECONDS, _ENCODE_SECONDS, _EMBED_SECONDS = 10, 60, 120


class Handles:
    def __init__(
        self,
        model: ServedModel,
        alone: bool,
        tokenizer: Any,
        detokenizer: Any,
        pools: list[PoolLink],
    ) -> None:
        """The last of `pools` takes the requests. Any before it is its prefill pool."""
        self._model, self.pools = model, list(map(Pool, pools))
        # During a redeploy a pool may hold another model. A lone one answers to any name.
        self._wanted = {"vocabulary": model.vocabulary} | ({} if alone else {"name": model.name})
        self._tokenizer = tokenizer.options(_by_reference=False)
        self._detokenizer = detokenizer.options(_by_reference=False)
        self._detokenize = self._tokenizer.options(method_name="detokenize")
        self._waking: asyncio.Task[None] | None = None
        self.health = HealthProbe(
            {"Tokenizer": self._tokenizer, "Detokenizer": self._detokenizer}, self.pools
        )

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        encoded: list[Encoded] | RequestError = await _call_stateless(
            self._tokenizer, _ENCODE_SECONDS, self._model, jobs
        )
        return encoded

    async def detokenize(self, ids: list[int]) -> str | RequestError:
        text: str | RequestError = await _call_stateless(
            self._detokenize, _ENCODE_SECONDS, self._model, ids
        )
        return text

    def generate(self, requests: list[Request]) -> AsyncGenerator[Ack | list[Output], None]:
        if len(self.pools) > 1 and not any(pool.running() for pool in self.pools):
            self._wake_prefill()
        return self.pools[-1].generate(self._wanted, requests)

    async def abort(self, ids: list[str]) -> None:
        await self.pools[-1].abort(ids)

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]:
        decoded: list[Decoded] = await _call_stateless(
            self._detokenizer, _DECODE_SECONDS, self._model.source, jobs
        )
        return decoded

    async def failed(self, stage: str) -> bool:
        return await self.health.failed(stage)

    def _wake_prefill(self) -> None:
        """Otherwise it would begin to load only once a decode replica is up to call it."""

        async def call() -> None:
            with contextlib.suppress(RayActorError, grpc.RpcError, DeploymentUnavailableError):
                await self.pools[0].handle.describe.remote()

        if self._waking is None or self._waking.done():
            self._waking = detach(call())


class EmbedderHandles:
    def __init__(self, model: EmbeddingConfig, embedder: Any) -> None:
        self._source = model.source
        self.health = HealthProbe({"Embedder": embedder.options(_by_reference=False)}, [])
        self._read = embedder.options(method_name="read", _by_reference=False)
        self._embed = embedder.options(method_name="embed", _by_reference=False)

    async def read(self, job: ReadJob) -> list[Passage] | RequestError:
        passages: list[Passage] | RequestError = await self._call(self._read, job)
        return passages

    async def embed(self, job: EmbedJob) -> list[bytes] | RequestError:
        vectors: list[bytes] | RequestError = await self._call(self._embed, job)
        return vectors

    async def failed(self, stage: str) -> bool:
        return await self.health.failed(stage)

    async def _call(self, handle: Any, job: ReadJob | EmbedJob) -> Any:
        # Serve mixes up calls that are made at once in one request's context.
        call = _call_stateless(handle, _EMBED_SECONDS, self._source, job)
        return await detach(call)


async def _call_stateless(handle: Any, seconds: float, *arguments: object) -> Any:
    """Serve does not retry a call whose replica dies after taking it."""
    pauses = list(_RETRY_PAUSES)
    while True:
        response = handle.remote(*arguments)
        try:
            async with asyncio.timeout(seconds):
                return await response
        except TimeoutError:  # or it only waits for a replica to start, which is no strike
            response.cancel()
            seconds *= 1.5
        except (RayActorError, grpc.RpcError, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                response.cancel()
                raise
            if not pauses:  # a replica that stops may also cancel its calls
                raise ConnectionError(one_line(error)) from error
            await asyncio.sleep(pauses.pop(0))
