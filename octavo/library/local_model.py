"""Runs the front end on a thread of its own, and feeds it enough prompts to fill the engine."""

import asyncio
import concurrent.futures
import functools
import random
import threading
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from octavo.api.image_urls import fetch_image
from octavo.config.served_model import resolve, resolve_task
from octavo.config.settings import Settings, read_settings
from octavo.engine.types import MAX_WAITING
from octavo.errors import RequestError, StartupError, as_startup_error
from octavo.frontend.images import ImagePipeline
from octavo.frontend.pipeline import Pipeline
from octavo.frontend.types import GenerationRequest
from octavo.frontend.updates import Updates
from octavo.library.inputs import plain
from octavo.library.local_stages import LocalStages
from octavo.library.outputs import RequestOutput, request_output
from octavo.replica.engine_loop import engine_died

T = TypeVar("T")

# Nobody is waiting on a connection, and `_OPEN_BATCHES` bounds the queue.
_NO_LIMITS = {"request_timeout_s": 1e7, "max_queued_tokens": 2**62}
_SIGNAL_SECONDS, _SHUTDOWN_SECONDS = 0.1, 2
_OPEN_BATCHES = 2  # the engine's running batch, and as many sequences that wait for a place in it
_ONLY_FOR_SERVERS = (
    "models",
    "embedding_model",
    "rerank_model",
    "prefill_replicas",
    "decode_replicas",
)


class Job(NamedTuple):
    """One prompt to answer."""

    place: int  # among the caller's prompts
    request: GenerationRequest
    adapter: str | None = None


def local_settings(given: Mapping[str, Any]) -> Settings:
    """Validates a server's settings for use in one process."""
    with as_startup_error("a setting is not valid", RequestError):
        settings = resolve_task(read_settings(_NO_LIMITS | plain(given)))
    for name in _ONLY_FOR_SERVERS:
        if getattr(settings, name):
            raise StartupError(f"{name} needs a server: use `octavo serve`")
    if settings.tensor_parallel_size > 1:
        raise StartupError("tensor_parallel_size above 1 needs a server: use `octavo serve`")
    if settings.task != "generate":
        raise StartupError(
            f"a model for the task {settings.task} needs a server: use `octavo serve`"
        )
    return settings


class LocalModel:
    """One model in this process. Its coroutines run on its own event loop, through `submit`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.model = settings, resolve(settings)
        self.stages = stages = LocalStages(self.model, settings)
        self.updates = Updates(stages, self.model, settings)
        fetch = functools.partial(fetch_image, settings.allowed_media_domains)
        images = ImagePipeline(settings, stages if self.model.vision else None, fetch)
        self.pipeline = Pipeline(stages, self.model, settings, images)
        stages.on_death = functools.partial(self.pipeline.fail_all, engine_died())
        self._seeds = random.Random(settings.seed)
        self._window = min(_OPEN_BATCHES * settings.max_num_seqs, MAX_WAITING // 2)
        self._open_sequences, self._has_room = 0, asyncio.Event()
        loaded = stages.load()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="octavo", daemon=True)
        self._thread.start()
        self._uncancellable: concurrent.futures.Future[Any] | None = None  # the latest
        self.run_to_end(stages.start(*loaded))

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if not self._thread.is_alive():
            work.close()
            raise RequestError("The LLM is closed.", code="closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Waits for a coroutine's result. Ctrl-C cancels it."""
        future = self.submit(work)
        try:
            _wait(future)
            return future.result()
        finally:
            future.cancel()

    def run_to_end(self, work: Coroutine[Any, Any, T]) -> T:
        """As `run`, for work that must not stop halfway. Ctrl-C ends only the wait."""
        self._uncancellable = future = self.submit(work)
        _wait(future)
        return future.result()

    def wait_for_unfinished(self) -> None:
        """Waits for work of `run_to_end` that a Ctrl-C left running."""
        if self._uncancellable:
            _wait(self._uncancellable)

    def close(self) -> None:
        """Frees the model and ends the threads. On the model's own thread it does not wait."""
        is_own_thread = threading.current_thread() is self._thread
        if self._thread.is_alive():
            if not is_own_thread:
                self.wait_for_unfinished()
            stopped = self.submit(self._shut_down())
            stopped.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
            if not is_own_thread:
                self._thread.join()

    def seeded(self, request: GenerationRequest) -> GenerationRequest:
        """Gives a request the next seed, so that the setting `seed` makes a job repeatable."""
        seed = self._seeds.getrandbits(64)
        return request if request.seed is not None else replace(request, seed=seed)

    async def check(self, request: GenerationRequest) -> None:
        """Raises the error that the request would get once its turn came."""
        self.stages.replica.engine.check(await self.pipeline.preview(request))

    async def answer(
        self, jobs: list[Job], on_done: Callable[[int, RequestOutput | RequestError], None]
    ) -> None:
        """Answers jobs, and gives `on_done` each one's place and result. It may raise to end all.

        Calls share the window of open sequences, so one fills the engine as another drains.
        """

        async def answer_one(job: Job) -> None:
            result: RequestOutput | RequestError
            try:
                self.stages.replica.loop.require_alive()
                async with self.pipeline.open(
                    [job.request], False, None, job.adapter
                ) as generation:
                    generation.is_bounded = False  # the caller is to have all of it anyway
                    result = request_output(generation, await generation.whole())
            except RequestError as error:
                result = error
            on_done(job.place, result)

        try:
            async with asyncio.TaskGroup() as group:
                for job in jobs:
                    while self._open_sequences >= self._window:
                        self._has_room.clear()
                        await self._has_room.wait()
                    self._open_sequences += job.request.n
                    task = group.create_task(answer_one(job))
                    task.add_done_callback(functools.partial(self._release, job.request.n))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await self.stages.stop(keep_weights=False)
        if others:
            await asyncio.wait(others, timeout=_SHUTDOWN_SECONDS)

    def _release(self, sequences: int, _: object) -> None:
        self._open_sequences -= sequences
        self._has_room.set()


def _wait(future: concurrent.futures.Future[Any]) -> None:
    """Waits in short turns: an endless wait would miss a Ctrl-C that another thread receives."""
    while not concurrent.futures.wait([future], _SIGNAL_SECONDS).done:
        pass
