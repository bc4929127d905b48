"""The front end's stages, implemented as Ray Serve handle calls."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar

import grpc
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.handles.health import HealthProbe
from deployments.ray_compat import caller_is_cancelled, with_transport
from deployments.replica_pool import PoolHandle, ReplicaPool
from octavo.config.served_model import ServedModel
from octavo.engine.types import Ack, Output, Request
from octavo.errors import RequestError, one_line
from octavo.models.pooling.config import EmbeddingConfig
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, TokenizeJob
from octavo.tasks import SingleFlight, detach
from octavo.tokenizer.detokenizer import Decoded, DecodeJob
from octavo.tokenizer.types import Encoded, EncodeJob

T = TypeVar("T")
Call = Coroutine[Any, Any, T]

_RETRY_PAUSES = 0, 0.5, 2  # seconds
# Timeouts, since a call to a node that is cut off gets no error. The tokenizer's is long because a
# call may wait behind large texts.
_DECODE_SECONDS, _ENCODE_SECONDS, _EMBED_SECONDS = 10, 60, 120


class StageHandles:
    """The front end's `Stages` for one chat model, as calls to the other deployments."""

    def __init__(
        self,
        model: ServedModel,
        is_only_model: bool,
        tokenizer: Any,
        detokenizer: Any,
        pools: list[PoolHandle],
    ) -> None:
        """The last of `pools` takes the requests. Any before it is its prefill pool."""
        self._model, self.pools = model, list(map(ReplicaPool, pools))
        # During a redeploy a pool may hold another model, so each call says what it requires.
        self._required = {"vocabulary": model.vocabulary}
        if not is_only_model:  # a lone model answers to any name
            self._required["name"] = model.name
        self._tokenizer, self._detokenizer = with_transport(tokenizer), with_transport(detokenizer)
        self._detokenize = self._tokenizer.options(method_name="detokenize")
        self._prefill_waker = SingleFlight(self._wake_prefill)
        self.health = HealthProbe(
            {"Tokenizer": self._tokenizer, "Detokenizer": self._detokenizer}, self.pools
        )

    def encode(self, jobs: list[EncodeJob]) -> Call[list[Encoded] | RequestError]:
        return _call_stateless(self._tokenizer, _ENCODE_SECONDS, self._model, jobs)

    def detokenize(self, ids: list[int]) -> Call[str | RequestError]:
        return _call_stateless(self._detokenize, _ENCODE_SECONDS, self._model, ids)

    def generate(self, requests: list[Request]) -> AsyncGenerator[Ack | list[Output], None]:
        if len(self.pools) > 1 and not any(pool.running() for pool in self.pools):
            self._prefill_waker.start()
        return self.pools[-1].generate(self._required, requests)

    async def abort(self, ids: list[str]) -> None:
        await self.pools[-1].abort(ids)

    def decode(self, jobs: list[DecodeJob]) -> Call[list[Decoded]]:
        return _call_stateless(self._detokenizer, _DECODE_SECONDS, self._model.source, jobs)

    async def failed(self, stage: str) -> bool:
        return await self.health.failed(stage)

    async def _wake_prefill(self) -> None:
        """Scales the prefill pool up from zero, so that it loads while the decode pool does."""
        with contextlib.suppress(RayActorError, grpc.RpcError, DeploymentUnavailableError):
            await self.pools[0].handle.describe.remote()


class EmbedderHandles:
    """The front end's `Embedders`, as calls to the embedder deployment.

    One request makes several calls at once, so each is detached from its context.
    """

    def __init__(self, model: EmbeddingConfig, embedder: Any) -> None:
        self._source = model.source
        self.health = HealthProbe({"Embedder": with_transport(embedder)}, [])
        self._tokenize = with_transport(embedder, method_name="tokenize")
        self._embed = with_transport(embedder, method_name="embed")

    def tokenize(self, job: TokenizeJob) -> Call[list[EmbedInput] | RequestError]:
        return self._call(self._tokenize, job)

    def embed(self, job: EmbedJob) -> Call[list[bytes] | RequestError]:
        return self._call(self._embed, job)

    async def failed(self, stage: str) -> bool:
        return await self.health.failed(stage)

    async def _call(self, handle: Any, job: TokenizeJob | EmbedJob) -> Any:
        return await detach(_call_stateless(handle, _EMBED_SECONDS, self._source, job))


async def _call_stateless(handle: Any, seconds: float, *arguments: object) -> Any:
    """Calls a deployment that keeps no state, and calls again if the replica is lost or silent.

    Serve does not retry a call whose replica dies after taking it. Raises `ConnectionError` once
    `_RETRY_PAUSES` are used up.
    """
    pauses = list(_RETRY_PAUSES)
    while True:
        response = handle.remote(*arguments)
        try:
            async with asyncio.timeout(seconds):
                return await response
        except TimeoutError:  # uses up no retry: a replica may just be starting
            response.cancel()
            seconds *= 1.5
        except (RayActorError, grpc.RpcError, asyncio.CancelledError) as error:
            if caller_is_cancelled():
                response.cancel()
                raise
            if not pauses:
                raise ConnectionError(one_line(error)) from error
            await asyncio.sleep(pauses.pop(0))
