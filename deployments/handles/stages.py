"""The front end's stages, implemented as calls to the other deployments."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ray.serve.exceptions import DeploymentUnavailableError

from deployments.handles.call import call_handle
from deployments.handles.health import HealthProbe
from deployments.handles.methods import DECODE, EMBED_IMAGE, ENCODE, LAY_OUT_IMAGE
from deployments.handles.updates import GeneratorHandles
from deployments.ray_compat import with_transport
from deployments.replica_pool import PoolHandle, ReplicaPool
from deployments.replica_set import ReplicaSet
from octavo.config.served_model import PoolingConfig, ServedModel
from octavo.config.settings import Settings
from octavo.engine.types import Ack, Output, Request
from octavo.errors import RequestError
from octavo.frontend import images, pooling
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, TokenizeJob
from octavo.models.vision.types import ImageEmbeddings, ImageJob, ImageLayout
from octavo.rpc.codec import Method, differences, from_differences
from octavo.tasks import SingleFlight, detach
from octavo.tokenizer.detokenizer import Decoded, DecodeJob
from octavo.tokenizer.types import Encoded, EncodeJob

T = TypeVar("T")
Call = Coroutine[Any, Any, T]

_RETRY_PAUSES = 0, 0.5, 2  # seconds
_WAKE_PAUSE = 0.05
# Timeouts, since a call to a node that is cut off gets no error. The tokenizer's is long because a
# call may wait behind large texts.
_DECODE_SECONDS, _ENCODE_SECONDS, _EMBED_SECONDS = 10, 60, 120


class StageHandles:
    """The front end's `Stages` for one chat model, as calls to the other deployments.

    The tokenizer and the detokenizer are called by RPC where a replica that has the model answers.
    Otherwise the call goes through Serve, which waits for a replica, and that loads the model.
    """

    def __init__(
        self,
        model: ServedModel,
        settings: Settings,
        tell_ingresses: Callable[[], Awaitable[object]],
        is_only_model: bool,
        tokenizer: Any,
        detokenizer: Any,
        pools: list[PoolHandle],
        vision_encoder: Any | None,
    ) -> None:
        """The last of `pools` takes the requests. Any before it is its prefill pool."""
        self._model, self.pools = model, list(map(ReplicaPool, pools))
        self.generators = GeneratorHandles(settings, self.pools, tell_ingresses)
        # During a redeploy a pool may hold another model, so each call says what it requires.
        self._required = {"vocabulary": model.vocabulary}
        if not is_only_model:  # a lone model answers to any name
            self._required["name"] = model.name
        self._tokenizer, self._detokenizer = with_transport(tokenizer), with_transport(detokenizer)
        self._detokenize = self._tokenizer.options(method_name="detokenize")
        self._tokenizers, self._detokenizers = ReplicaSet(tokenizer), ReplicaSet(detokenizer)
        self._prefill_waker = SingleFlight(self._wake_prefill)
        stages = {"tokenizer": self._tokenizer, "detokenizer": self._detokenizer}
        if vision_encoder:
            stages[images.STAGE] = with_transport(vision_encoder)
        self.health = HealthProbe(stages, self.pools)
        self.vision = None
        if vision_encoder:
            self.vision = VisionHandles(model.vision_key, stages[images.STAGE], self.health)

    def encode(self, jobs: list[EncodeJob]) -> Call[list[Encoded] | RequestError]:
        return _with_retries(lambda: self._encode(jobs), _ENCODE_SECONDS)

    def detokenize(self, ids: list[int]) -> Call[str | RequestError]:
        return _with_retries(
            lambda: call_handle(self._detokenize, self._model, ids), _ENCODE_SECONDS
        )

    def generate(self, requests: list[Request]) -> AsyncGenerator[Ack | list[Output], None]:
        if len(self.pools) > 1 and not any(pool.running() for pool in self.pools):
            self._prefill_waker.start()
        version = self.generators.version
        return self.pools[-1].generate(
            self._required, requests, version if version.revision else None
        )

    def abort(self, ids: list[str]) -> None:
        self.pools[-1].abort(ids)

    def decode(self, jobs: list[DecodeJob]) -> Call[list[Decoded]]:
        return _with_retries(lambda: self._decode(jobs), _DECODE_SECONDS)

    async def failed(self, stage: str) -> bool:
        return await self.health.failed(stage)

    async def _encode(self, jobs: list[EncodeJob]) -> Any:
        key = self._model.fingerprint
        if client := await self._tokenizers.pick(key):
            return from_differences(Encoded, await client.call(ENCODE, (key, differences(jobs))))
        return await call_handle(self._tokenizer, self._model, jobs)

    async def _decode(self, jobs: list[DecodeJob]) -> Any:
        key = self._model.vocabulary
        if client := await self._detokenizers.pick(key):
            return await client.call(DECODE, (key, jobs))
        return await call_handle(self._detokenizer, self._model, jobs)

    async def _wake_prefill(self) -> None:
        """Scales the prefill pool up from zero, so that it loads while the decode pool does."""
        with contextlib.suppress(DeploymentUnavailableError):
            await self.pools[0].wake()


class VisionHandles:
    """The front end's `ImageEncoders`, as calls to one model's vision encoders.

    An image always goes to the same replica, whose cache may have it.
    """

    def __init__(self, model_key: str, handle: Any, health: HealthProbe) -> None:
        self._key, self._handle, self._replicas = model_key, handle, ReplicaSet(handle)
        self._health, self._waker = health, SingleFlight(self._wake)

    def layout(self, job: ImageJob) -> Call[ImageLayout]:
        return _with_retries(lambda: self._call(LAY_OUT_IMAGE, job), None)

    def embed(self, job: ImageJob) -> Call[ImageEmbeddings]:
        return _with_retries(lambda: self._call(EMBED_IMAGE, job), None)

    async def failed(self, stage: str) -> bool:
        return await self._health.failed(stage)

    async def _call(self, method: Method[ImageJob, T], job: ImageJob) -> T:
        while not (client := await self._replicas.pick_by_hash(self._key, job.data)):
            await self._waker()
        return await client.call(method, job)

    async def _wake(self) -> None:
        """Waits for a replica to run. A call that waits in Serve scales them up from zero."""
        with contextlib.suppress(ConnectionError):
            await call_handle(self._handle.ping)
        await asyncio.sleep(_WAKE_PAUSE)


class EmbedderHandles:
    """The front end's `Embedders`, as calls to the embedder or the reranker deployment.

    One request makes several calls at once, so each is detached from its context.
    """

    def __init__(self, model: PoolingConfig, embedder: Any) -> None:
        self._source = model.source
        self.health = HealthProbe({pooling.STAGES[model.task]: with_transport(embedder)}, [])
        self._tokenize = with_transport(embedder, method_name="tokenize")
        self._embed = with_transport(embedder, method_name="embed")

    def tokenize(self, job: TokenizeJob) -> Call[list[EmbedInput] | RequestError]:
        return self._call(self._tokenize, job)

    def embed(self, job: EmbedJob) -> Call[list[bytes] | RequestError]:
        return self._call(self._embed, job)

    async def failed(self, stage: str) -> bool:
        return await self.health.failed(stage)

    async def _call(self, handle: Any, job: TokenizeJob | EmbedJob) -> Any:
        call = _with_retries(lambda: call_handle(handle, self._source, job), _EMBED_SECONDS)
        return await detach(call)


async def _with_retries(call: Callable[[], Awaitable[T]], seconds: float | None) -> T:
    """Calls a deployment that keeps no state, and calls again if the replica is lost or silent.

    Raises `ConnectionError` once `_RETRY_PAUSES` are used up.
    """
    pauses = list(_RETRY_PAUSES)
    while True:
        try:
            async with asyncio.timeout(seconds):
                return await call()
        except TimeoutError:  # uses up no retry: a replica may just be starting
            seconds = seconds and 1.5 * seconds
        except ConnectionError:
            if not pauses:
                raise
            await asyncio.sleep(pauses.pop(0))
