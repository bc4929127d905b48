"""Token ids in, token ids out: `serve.batch` admits, and the engine batches continuously.

One class serves a single pool, a prefill pool and a decode pool. The last has a link to prefill.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn, cast

from ray import serve

from deployments.actors.tensor_parallel_worker import start_workers
from deployments.replica_pool import Pool, PoolLink, load_report
from deployments.replica_setup import set_up_replica
from octavo import machine
from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.startup.backend_selection import NO_KV_TRANSFER
from octavo.engine.types import Ack, EngineStats, Output, Request, RuntimeInfo
from octavo.errors import RequestError, StartupError, UnavailableError
from octavo.observability.event_log import EventQuery, EventReport
from octavo.replica.autoscaling_metrics import AutoscalingMetrics
from octavo.replica.output_streams import OutputStreams
from octavo.tokenizer.vocabulary import GrammarVocabulary

logger = logging.getLogger("ray.serve")


class Generator:
    """A method's `seat` is for the caller's router."""

    async def __init__(  # type: ignore[misc]
        self,
        config: EngineConfig,
        settings: Settings,
        vocabulary: str,
        fair_requests: int,
        progress_file: Path | None,
        prefill: PoolLink | None,
    ) -> None:
        # Here, because whatever builds the graph imports this module and has no use for torch.
        from octavo.engine.sample.structured_output import Grammars
        from octavo.engine.startup.build import fingerprint_of, load_engine, warm_up
        from octavo.replica.engine_loop import EngineLoop
        from octavo.replica.kv_transfer import KVTransfers
        from octavo.replica.unary_requests import UnaryRequests

        set_up_replica()
        progress = functools.partial(_report, progress_file) if progress_file else None
        is_sharded = config.tensor_parallel_size > 1
        ranks, self._other_ranks = start_workers(config, _exit) if is_sharded else (None, [])
        engine = load_engine(config, progress, ranks)
        if len(settings.pools) > 1 and engine.runtime.cache != "paged":
            raise StartupError(NO_KV_TRANSFER)
        warm_up(engine, settings.warmup_batches)
        source = config.source
        tokens = functools.partial(GrammarVocabulary, source.folder(), source.trust_remote_code)
        grammars = Grammars(tokens, engine.runner.logits.width)
        if engine.runtime.device == "cuda":  # its memory is free there, and a pause is many steps
            grammars.prepare()
        gc.freeze()  # a full collection should not outlast a step
        machine.prepare_threads()

        self._runtime = engine.runtime
        self._fingerprint = fingerprint_of(config, engine.runtime)
        self._marks = {  # that a caller may insist on
            "name": settings.name,
            "vocabulary": vocabulary,
            "fingerprint": self._fingerprint,
            "blocks": f"{self._fingerprint}/{config.block_size}",
        }
        self._pressure = AutoscalingMetrics(
            engine.runtime, fair_requests, engine.scheduler.limits.max_tokens
        )
        self._prefills: collections.Counter[str] = collections.Counter()  # by caller
        self._batch_wait = settings.batch_wait_ms / 1e3
        self._admit = cast(Any, self.admit)  # its type lacks the setters
        self._admit.set_max_batch_size(settings.max_batch_size)
        event_loop = asyncio.get_running_loop()
        self._loop = EngineLoop(
            engine,
            deliver=lambda outputs: event_loop.call_soon_threadsafe(self._deliver, outputs),
            on_death=lambda: _exit("the engine's thread died"),
            interval=settings.stream_interval_ms / 1e3,
            max_queued_tokens=settings.max_queued_tokens,
            replica=serve.get_replica_context().replica_id.unique_id,
        )
        self._kv_transfers = None
        if prefill:
            fetch = functools.partial(Pool(prefill).prefill, {"blocks": self._marks["blocks"]})
            self._kv_transfers = KVTransfers(self._loop, engine.scheduler, fetch, self._deliver)
        self._way_in = way_in = self._kv_transfers or self._loop
        self._output_streams = OutputStreams(
            grammars.attach, self._enqueue, way_in.abort, self._fingerprint
        )
        self._unary_requests = UnaryRequests(self._loop)

    @serve.batch
    async def admit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        return self._way_in.submit(calls)

    async def generate(
        self, ingress: str, wanted: dict[str, str], requests: list[Request], seat: None = None
    ) -> AsyncIterator[Ack | list[Output]]:
        if not wanted.items() <= self._marks.items():
            yield Ack(requests[0].id, self._fingerprint, _of_another_model())
            return
        async with contextlib.aclosing(
            self._output_streams.generate(ingress, requests)
        ) as messages:
            async for message in messages:
                yield message

    async def prefill(
        self, caller: str, wanted: dict[str, str], request: Request, seat: None = None
    ) -> Output | RequestError:
        if not wanted.items() <= self._marks.items():
            return _of_another_model()
        self._prefills.update([caller])
        try:
            return await self._unary_requests.run(request, self._enqueue)
        finally:
            self._prefills -= collections.Counter([caller])

    async def abort(self, ids: list[str], seat: None = None) -> None:
        self._way_in.abort(ids)

    async def probe(self, seat: None = None) -> str | None:
        return await self._unary_requests.probe()

    async def describe(self, seat: None = None) -> tuple[RuntimeInfo, EngineStats]:
        return self._runtime, self._loop.stats()

    async def observe(self, ask: EventQuery, seat: None = None) -> EventReport:
        return self._loop.observer.report(ask)

    async def record_replica_metadata(self) -> dict[str, str]:
        return self._marks

    async def record_routing_stats(self) -> dict[str, Any]:
        return load_report(self._prefills or self._output_streams.loads())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._loop.stats()  # a probe is no reason to stay up
        stats = dataclasses.replace(stats, admitted=stats.admitted - self._unary_requests.probes)
        return self._pressure(stats, self._kv_transfers.away() if self._kv_transfers else ())

    async def check_health(self) -> None:
        if fault := self._loop.fault():
            _exit(fault)
        await asyncio.gather(*(rank.ping.remote() for rank in self._other_ranks))

    async def _enqueue(self, requests: list[Request]) -> RequestError | None:
        self._admit.set_batch_wait_timeout_s(0 if self._loop.idle else self._batch_wait)
        refusal: RequestError | None = await self._admit(requests)
        return refusal

    def _deliver(self, outputs: list[Output]) -> None:
        self._output_streams.deliver(self._unary_requests.take_own(outputs))


def _of_another_model() -> RequestError:
    message = "The model is being replaced, and no generator for this request is up."
    return UnavailableError(message, code="replica_lost")


def _report(file: Path, done: int, total: int) -> None:
    # A replacement replica finds the file's folder gone, and nobody watching.
    with contextlib.suppress(OSError):
        file.write_text(f"{done} {total}\n")


def _exit(reason: str) -> NoReturn:
    """Serve would drain a sick replica first, and its requests would hang for that long."""
    logger.critical("ending this replica: %s", reason)
    os._exit(1)
