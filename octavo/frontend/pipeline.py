"""Takes each request through the tokenizer, a generator and the detokenizer.

    images            images to embeddings, for a model that takes them
    input_processor   prompts to token ids and sampling parameters, in a new RequestState
    engine_client     submits those to a generator, and reads its output stream
    failover          submits them again if that generator is lost
    output_processor  token ids to deltas of text, which the caller reads

The ingress holds all of a request's state, so it can repeat its call to any stage that is lost.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.engine.types import Request, RoutingHints
from octavo.errors import RequestError
from octavo.frontend.engine_client import EngineClient
from octavo.frontend.failover import Failover
from octavo.frontend.images import ImagePipeline
from octavo.frontend.input_processor import InputProcessor, Spans
from octavo.frontend.output_processor import OutputProcessor
from octavo.frontend.request_stats import RequestStats
from octavo.frontend.stages import Stages, call_stage, timed_out
from octavo.frontend.types import Generation, GenerationRequest
from octavo.tokenizer.types import Encoded, EncodeJob

_STREAM_START_SECONDS = 5  # a streamed response begins after this, even with no generator yet
_DECODES_PER_INTERVAL = 5  # calls to the detokenizer, besides those for first and last tokens


class Pipeline:
    """Serves one model's requests. Not thread-safe: use it from one event loop."""

    def __init__(
        self,
        stages: Stages,
        model: ServedModel,
        settings: Settings,
        images: ImagePipeline | None = None,
    ) -> None:
        self._images = images or ImagePipeline(settings)
        self._stages, self._timeout = stages, settings.request_timeout_s
        self._inputs = InputProcessor(model, settings)
        self._outputs = OutputProcessor(
            stages, model, settings.stream_interval_ms / 1e3 / _DECODES_PER_INTERVAL
        )
        self._failover = Failover(self._outputs, stages.failed)
        self._engine = EngineClient(stages, self._outputs, self._failover)

    @property
    def served(self) -> int:
        return self._outputs.served

    @contextlib.asynccontextmanager
    async def open(
        self,
        requests: list[GenerationRequest],
        streamed: bool,
        route: RoutingHints | None = None,
        adapter: str | None = None,
        stats: RequestStats | None = None,
    ) -> AsyncIterator[Generation]:
        """Starts a request, and yields its answers to read. Leaving the context aborts it.

        A refusal is raised before the yield, so that it can become an HTTP status. But a stream
        that waits long for a generator is yielded anyway, so that it can send keep-alives.
        """
        loop, stats = asyncio.get_running_loop(), stats or RequestStats()
        deadline = loop.time() + self._timeout
        prompts, spans = await self._read_prompts(requests, stats.caller.tenant)
        self._engine.check_room(stats.caller.tenant, sum(request.n for request in requests))
        state = self._inputs.process(requests, prompts, spans, streamed, route, adapter, stats)
        self._outputs.requests[state.id] = state
        self._engine.submit(state)
        timer = loop.call_at(deadline, lambda: self._outputs.fail(state, timed_out(self._timeout)))
        accepted = asyncio.create_task(self._failover.wait_for(state.accepted, state))
        try:
            await asyncio.wait([accepted], timeout=_STREAM_START_SECONDS if streamed else None)
            if state.generation.error:
                raise state.generation.error
            yield state.generation
        finally:
            timer.cancel()
            accepted.cancel()
            self._outputs.remove(state, *state.choices)

    async def preview(self, request: GenerationRequest) -> Request:
        """Returns what the engine would get of a request, but for its images' embeddings."""
        cache_salt = self._inputs.cache_salt(request.cache_salt, "")
        prompt, _ = await self._images.lay_out(request.prompt, cache_salt)
        encoded = await self._encode([self._inputs.encode_job(request, prompt)])
        state = self._inputs.process([request], encoded, [()], False, None, None, RequestStats())
        return state.engine_requests[0]

    async def tokenize(self, job: EncodeJob, tenant: str) -> Encoded:
        """Tokenizes a prompt that is not to be answered. Its images count, and are not embedded."""
        prompt, _ = await self._images.lay_out(job.prompt, self._inputs.cache_salt("", tenant))
        return (await self._encode([job._replace(prompt=prompt)]))[0]

    async def detokenize(self, ids: list[int]) -> str:
        call = self._stages.detokenize(ids)
        return await call_stage("tokenizer", call, self._stages.failed, self._timeout)

    def cancel(self, name: str, tenant: str | None = None) -> bool:
        """Aborts the choices that go by `name`, of one tenant or of all. Says if there were any.

        A name is a request's id after any prefix (`chatcmpl-`), `{request id}-{choice index}`,
        or the label that the client gave.
        """
        named = [
            (state, choice)
            for state in self._outputs.requests.values()
            if tenant is None or tenant == state.stats.caller.tenant
            for index, choice in state.choices.items()
            if name.endswith(state.id) or name in (f"{state.id}-{index}", choice.label)
            if choice.finish_reason is None
        ]
        for state, choice in named:
            self._outputs.cancel(state, choice)
        return bool(named)

    def fail_all(self, error: RequestError) -> None:
        """Ends every open request with this error."""
        for state in list(self._outputs.requests.values()):
            self._outputs.fail(state, error)

    async def _read_prompts(
        self, requests: list[GenerationRequest], tenant: str
    ) -> tuple[list[Encoded], list[Spans]]:
        """Returns each prompt's tokens, and its images' embeddings if it fits the context."""
        laid_out = [
            await self._images.lay_out(
                each.prompt, self._inputs.cache_salt(each.cache_salt, tenant)
            )
            for each in requests
        ]
        jobs = map(self._inputs.encode_job, requests, (prompt for prompt, _ in laid_out))
        prompts = await self._encode(list(jobs))
        return prompts, [
            await self._images.embed(images, encoded.image_starts)
            for (_, images), encoded in zip(laid_out, prompts, strict=True)
        ]

    async def _encode(self, jobs: list[EncodeJob]) -> list[Encoded]:
        call = self._stages.encode(jobs)
        return await call_stage("tokenizer", call, self._stages.failed, self._timeout)
