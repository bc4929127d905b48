"""Token ids in, token ids out: `serve.batch` admits, and the engine batches continuously."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn, cast

from ray import serve

from deployments.logs import join_serves_log
from octavo import machine
from octavo.engine.carriers import Carriers
from octavo.engine.config import EngineConfig
from octavo.engine.messages import Output, Receipt, Request, Runtime, Stats
from octavo.errors import RequestError
from octavo.settings import Settings
from octavo.text.vocabulary import GrammarVocabulary

logger = logging.getLogger("ray.serve")


class Generator:
    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, settings: Settings, progress_file: Path | None
    ) -> None:
        # Here, because whatever builds the graph imports this module and has no use for torch.
        from octavo.engine.grammar import Grammars
        from octavo.engine.loader import fingerprint_of, load_engine, warm_up
        from octavo.engine.loop import EngineLoop

        join_serves_log()
        progress = functools.partial(_report, progress_file) if progress_file else None
        engine = load_engine(config, progress)
        warm_up(engine, settings.warmup_batches)
        vocabulary = functools.partial(GrammarVocabulary, config.source.folder())
        grammars = Grammars(vocabulary, engine.runner.logits.width)
        if engine.runtime.device == "cuda":  # its memory is free there, and a pause is many steps
            grammars.prepare()
        gc.freeze()  # a full collection should not outlast a step
        machine.prepare_threads()

        self._runtime = engine.runtime
        self._batch_wait = settings.batch_wait_ms / 1e3
        self._admit = cast(Any, self.admit)  # its type lacks the setters
        self._admit.set_max_batch_size(settings.max_batch_size)
        self._carriers = Carriers(
            grammars.attach,
            self._enqueue,
            lambda ids: self._loop.abort(ids),
            fingerprint_of(config, engine.runtime),
        )
        event_loop = asyncio.get_running_loop()
        self._loop: EngineLoop = EngineLoop(
            engine,
            deliver=lambda outputs: event_loop.call_soon_threadsafe(
                self._carriers.deliver, outputs
            ),
            on_death=lambda: _exit("the engine's thread died"),
            interval=settings.stream_interval_ms / 1e3,
            max_queued_tokens=settings.max_queued_tokens,
        )

    @serve.batch
    async def admit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        return self._loop.submit(calls)

    async def generate(
        self, ingress: str, requests: list[Request]
    ) -> AsyncIterator[Receipt | list[Output]]:
        async with contextlib.aclosing(self._carriers.generate(ingress, requests)) as messages:
            async for message in messages:
                yield message

    async def abort(self, ids: list[str]) -> None:
        self._loop.abort(ids)

    async def describe(self) -> tuple[Runtime, Stats]:
        return self._runtime, self._loop.stats()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._loop.stats()
        return {"requests": stats.running + stats.waiting}

    async def check_health(self) -> None:
        if fault := self._loop.fault():
            _exit(fault)

    async def _enqueue(self, requests: list[Request]) -> RequestError | None:
        self._admit.set_batch_wait_timeout_s(0 if self._loop.idle else self._batch_wait)
        refusal: RequestError | None = await self._admit(requests)
        return refusal


def _report(file: Path, done: int, total: int) -> None:
    # A replacement replica finds the file's folder gone, and nobody watching.
    with contextlib.suppress(OSError):
        file.write_text(f"{done} {total}\n")


def _exit(reason: str) -> NoReturn:
    """Serve would drain a sick replica first, and its requests would hang for that long."""
    logger.critical("ending this replica: %s", reason)
    os._exit(1)
